"""The choice of a matmul, for cards that this machine lacks, and the harness's check that FP8 ran."""

import pytest
import torch

from fp8pass.cost.cards import named_gpu
from fp8pass.kernels.matmul.configs import NARROW, WIDE
from fp8pass.ops.matmul.plan import Problem, for_eager_call, for_fp8_operands, for_stored_weight
from fp8pass.recipes import get_recipe
from tests.harness import Net, assert_quantized, block_layers, eager_fp8, results

BF16 = torch.bfloat16


def problem(recipe, rows, card="H100", outputs=4096):
    return Problem(get_recipe(recipe).forward, named_gpu(card), rows, 4096, [outputs], BF16)


def summary(plan):
    return plan and (plan.kernel, plan.input, plan.splits)


@pytest.mark.parametrize(
    ("recipe", "rows", "card", "compiled", "eager"),
    [
        ("float8", 1, "H100", ("packed", "quantized", 4), ("packed", "prologue", 1)),
        ("float8", 64, "H100", ("scaled", "quantized", 1), ("packed", "quantized", 1)),
        ("float8", 512, "H100", ("scaled", "quantized", 1), ("scaled", "quantized", 1)),
        ("float8", 512, "A100", ("dense", "plain", 1), ("dense", "plain", 1)),
        ("int8", 512, "A100", ("packed", "quantized", 1), ("packed", "quantized", 1)),
        ("int4_wo", 1, "H100", ("packed", "plain", 1), ("packed", "prologue", 1)),
        ("int4_wo", 2, "H100", ("packed", "plain", 8), ("packed", "prologue", 1)),
        ("int4_wo", 24, "H100", ("packed", "plain", 8), ("packed", "plain", 8)),
        ("float8_blockwise", 24, "H100", ("packed", "rounded", 8), ("packed", "prologue", 1)),
        ("float8_blockwise", 512, "H100", ("blocks", "quantized", 1), None),
        ("float8_blockwise", 512, "L40S", ("dense", "rounded", 1), None),
    ],
)
def test_a_stored_weights_kernel_depends_on_tokens_card_and_caller(recipe, rows, card, compiled, eager):
    given = problem(recipe, rows, card)
    assert (summary(for_stored_weight(given)), summary(for_eager_call(given, BF16))) == (compiled, eager)


@pytest.mark.parametrize(
    ("rows", "outputs", "card", "tile"),
    [(4096, 4096, "H100", WIDE), (256, 1024, "H100", NARROW), (64, 4096, "H100", None), (4096, 4096, "L40S", None)],
)
def test_a_low_rank_term_is_an_epilogue_only_on_hopper_with_a_full_tile(rows, outputs, card, tile):
    given = problem("rowwise", rows, card, outputs)
    plan = for_fp8_operands(given, row_scales=True, low_rank=True)
    assert (plan.kernel, plan.tile) == ("adapted" if tile else "scaled", tile)
    assert for_fp8_operands(given, row_scales=True).kernel == "scaled"


def test_one_converted_layer_does_not_pass_for_a_converted_model():
    model, x = Net(4), torch.randn(64, 32)
    want, layers = results(model, x), block_layers(0, 1, 2, 3)
    assert_quantized(results(eager_fp8(model, layers), x), want, layers)
    with pytest.raises(AssertionError, match="FP8 was not used"):
        assert_quantized(results(eager_fp8(model, layers[:1]), x), want)
