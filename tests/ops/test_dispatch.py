"""Every recipe's arithmetic against a plain reference that shares no code with it."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fp8pass
from fp8pass import E2M1, E3M0, E4M3, E5M2, INT4, INT8, Cast, Format, Matmul, Recipe, get_recipe
from fp8pass.cost.cards import named_gpu
from fp8pass.frozen import weights
from fp8pass.kernels import reference
from fp8pass.ops import support
from fp8pass.ops.matmul import plan
from fp8pass.ptq.columns import to_stored, transform_input
from fp8pass.recipes import FROZEN, SIMULATED, TRAINING
from tests.harness import Module, assert_close, compile_and_run, eager_fp8, error, fp8_warnings, results


def levels(cast):
    """Every value of a format, written out."""
    e, m = cast.format.exponent_bits, cast.format.mantissa_bits
    if e == 0:
        return torch.arange(-(2**m) + (cast.levels not in ("asymmetric", "zero_point")), 2**m).double()
    least = 2 - 2 ** (e - 1)
    values = [k * 2.0 ** (least - m) for k in range(2**m)]
    values += [(1 + k / 2**m) * 2.0 ** (least + power) for power in range(2**e - 1) for k in range(2**m)]
    values = [value for value in values if value <= {E4M3: 448, E5M2: 57344}.get(cast.format, math.inf)]
    return torch.tensor(sorted({*values, *(-value for value in values)}), dtype=torch.float64)


def rounded(x, cast):
    """Block by block, to the nearest entry of the table."""
    if cast is None:
        return x.double()
    table, result = levels(cast), x.detach().cpu().double().clone(memory_format=torch.contiguous_format)
    rows, columns = (size or length for size, length in zip(cast.block, x.shape, strict=True))
    pieces = [piece for band in result.split(rows) for piece in band.split(columns, 1)]
    if cast.flattened:
        pieces = result.view(-1).split(min(4096, max(64, 2 ** math.ceil(math.log2(x.shape[1])))))
    for piece in pieces:
        scale, offset = piece.abs().max() / (table[-1] + 0.5 * (cast.levels == "tight")), 0
        if cast.levels == "asymmetric":
            scale = (piece.max() - piece.min()) / (len(table) - 1)
            offset = piece.min() - table[0] * scale
        elif cast.levels == "zero_point":
            low, high = piece.min().clamp(max=0), piece.max().clamp(min=0)
            scale = (high - low) / (len(table) - 1)
            offset = ((low / scale).round() - table[0]) * scale
        elif cast.scale_dtype == torch.bfloat16:  # rounded up to eight significant bits
            fraction, exponent = math.frexp(scale)
            scale = math.ldexp(math.ceil(fraction * 256), exponent - 8)
        elif cast.scaling == "unit":
            scale = 1
        elif cast.format.exponent_bits and not cast.exact_scale:
            scale = 2 ** scale.log2().ceil()
        nearest = torch.bucketize((piece - offset) / max(scale, 1e-300), (table[1:] + table[:-1]) / 2)
        piece.copy_(table[nearest] * scale + offset)
    return result.to(x.device)


def expected(step, a, b, contract):
    return contract(rounded(a, step and step.lhs), rounded(b, step and step.rhs))


class Ops(TorchDispatchMode):
    def __enter__(self):
        self.names = set()
        return super().__enter__().names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def frozen_layer(recipe, device, dtype=torch.float32, inputs=384, outputs=160):
    layer = nn.Linear(inputs, outputs).to(device, dtype)
    weight = layer.weight.detach().clone()
    assert fp8pass.quantize_(layer, recipe, filter="").converted == [""]
    return layer, weight


# The op that multiplies few tokens, and many.
KERNELS = {
    **dict.fromkeys(["float8", "float8_tensorwise", "float8_static", "float8_cast"], ("packed_matmul", "_scaled_mm")),
    **dict.fromkeys(
        ["float8_weight_only", "int8_w8a16_wo", "int4_w4a16_wo", "int4_w4a16_zp", "int4_w4a8_dq", "int4_w4a4_dq"],
        ("packed_matmul", "widen"),
    ),
    **dict.fromkeys(["int8_w8a8_dq", "llm_int8", "llm_int8_static"], ("packed_matmul",) * 2),
    "float8_blockwise": ("packed_matmul", "block_matmul"),
}


@pytest.mark.parametrize("name", FROZEN)
@pytest.mark.parametrize("tokens", [1, 17, 201])
def test_a_frozen_layer_computes_what_its_recipe_says(device, name, tokens):
    step = FROZEN[name].forward
    layer, weight = frozen_layer(get_recipe(name, dequantized_backward=True), device)
    x, grad = torch.randn(tokens, 384, device=device, requires_grad=True), torch.randn(tokens, 160, device=device)
    with Ops() as ran:
        y = layer(x)
    y.backward(grad)
    transform = step.rhs.columns, layer.frozen_weight().tensors.get("columns")
    values = layer.weight.clone().double()
    stored, weight = to_stored(values, *transform), to_stored(weight, *transform)
    if step.rhs.scale_dtype == torch.float32 and step.rhs.levels != "zero_point":
        assert error(stored, rounded(weight, step.rhs)) < 1e-3
    else:  # scales in bf16 move the grid a little, and must cost no accuracy
        assert 0.97 < error(stored, weight) / error(rounded(weight, step.rhs), weight) < 1.02
    assert KERNELS[name][tokens > plan.FEW_TOKENS] in ran
    assert error(y, rounded(transform_input(x, *transform), step.lhs) @ stored.t() + layer.bias) < 2e-3
    assert error(x.grad, grad.double() @ values) < 1e-3 and torch.allclose(layer.bias.grad, grad.sum(0), atol=1e-4)


def test_fp8_scales_follow_a_matmul_of_some_dozen_tokens(device):
    (layer, weight), x = frozen_layer("float8", device), torch.randn(70, 384, device=device)
    with Ops() as ran:
        y = layer(x)
    assert "_scaled_mm" in ran and error(y, expected(FROZEN["float8"].forward, x, weight, F.linear) + layer.bias) < 2e-3


@pytest.mark.parametrize("name", FROZEN)
def test_odd_widths_strides_zero_rows_nan_and_empty_batches(device, name):
    layer, weight = frozen_layer(name, device, torch.bfloat16, inputs=77, outputs=35)
    x = torch.randn(77, 2, 6, device=device).bfloat16().permute(1, 2, 0)
    x[0, 1] = 0
    y, budget = layer(x), 0.2 if "int4" in name else 0.06
    assert y.dtype == torch.bfloat16 and error(y, F.linear(x, weight, layer.bias)) < budget
    assert torch.equal(y[0, 1], layer.bias) and layer(x[:, :0]).shape == (2, 0, 35)
    for poison in (math.nan, math.inf):
        x[1, 2, 3] = poison
        finite = layer(x).isfinite().all(-1)
        assert not finite[1, 2] and (finite.sum() == 11 or name == "float8_tensorwise")


@pytest.mark.parametrize("tokens", [5, 201])
def test_llm_int8_keeps_outlier_columns_out_of_the_scales(device, tokens):
    x = torch.randn(tokens, 384, device=device)
    x[3, [0, 100, 383]] = torch.tensor([6.0, -300, 50], device=device)
    x[:, 100] *= 80
    layer, _ = frozen_layer("llm_int8", device)
    large = x.abs().amax(0) >= 6
    want = (rounded(x * ~large, Cast(INT8)) + x * large) @ layer.weight.clone().double().t() + layer.bias
    assert large.sum() == 3 and error(layer(x), want) < 1e-3


@pytest.mark.parametrize("formats", [(E5M2, E4M3), (E4M3, E5M2), (E5M2, E5M2)], ids=str)
def test_either_side_of_a_static_recipe_may_be_e5m2(device, formats):
    recipe = get_recipe("float8_static", input_format=formats[0], weight_format=formats[1])
    (layer, weight), x = frozen_layer(recipe, device), torch.randn(9, 384, device=device)
    assert error(layer(x), expected(recipe.forward, x, weight, F.linear) + layer.bias) < 2e-3


def test_freezing_in_chunks_gives_the_same_bytes(monkeypatch):
    matrix = torch.randn(300, 70) * torch.rand(300, 1)
    whole = {name: weights.freeze(matrix, recipe) for name, recipe in FROZEN.items()}
    monkeypatch.setattr(weights, "_CHUNK", 1)
    for name, recipe in FROZEN.items():
        assert torch.equal(
            weights.freeze(matrix, recipe).dequantize(torch.float32), whole[name].dequantize(torch.float32)
        )


@given(
    st.sampled_from([E4M3, E5M2, E2M1, E3M0, INT8, INT4, Format(3, 2), Format(1, 2), Format(0, 5)]),
    st.sampled_from([(1, None), (None, 1), (None, None), (1, 32), (32, 1), (3, 5)]),
    st.booleans(),
    st.integers(-60, 60),
)
def test_simulation_rounds_to_the_nearest_value_of_any_format(format, block, exact, exponent):
    x = torch.randn(19, 45, generator=torch.Generator().manual_seed(exponent % 7)) * 2.0**exponent
    cast = Cast(format, block, exact_scale=exact)
    ratio = error(reference.simulate(x, cast), x) / error(rounded(x, cast), x)
    assert ratio == pytest.approx(1, abs=1e-3 if cast.scale_dtype == torch.float32 else 0.15)


AFRESH = {name: recipe for name, recipe in (TRAINING | SIMULATED).items() if not recipe.reuses_rows}


@pytest.mark.parametrize("name", AFRESH)
def test_all_three_matmuls_of_a_training_recipe(device, name):
    recipe = AFRESH[name]
    layer = eager_fp8(nn.Linear(200, 144).to(device), [""], name)
    x, grad = torch.randn(150, 200, device=device, requires_grad=True), torch.randn(150, 144, device=device)
    with Ops() as ran:
        y = layer(x)
    y.backward(grad)
    assert recipe.simulated or {"packed_matmul", "block_matmul"} & ran
    assert error(y, expected(recipe.forward, x, layer.weight, F.linear) + layer.bias) < 2e-3
    assert error(x.grad, expected(recipe.grad_input, grad, layer.weight, torch.mm)) < 2e-3
    assert error(layer.weight.grad, expected(recipe.grad_weight, grad, x, lambda g, x: g.t() @ x)) < 2e-3
    assert torch.allclose(layer.bias.grad, grad.sum(0), atol=1e-4)


def test_an_outlier_threshold_helps_int8_training():
    layer, x = nn.Linear(64, 64), torch.randn(40, 64)
    x[:, 3] *= 100
    layer.weight.data[:, 3] = 0
    plain, careful = (eager_fp8(layer, [""], get_recipe("switchback", outlier_threshold=t)) for t in (None, 6.0))
    assert error(careful(x), layer(x)) < 0.01 < 0.1 < error(plain(x), layer(x))


def mlp():
    layers = {name: nn.Linear(128, 128) for name in ("gate", "up", "down")}
    return Module(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **layers)


@pytest.mark.parametrize(
    ("name", "op", "count"),
    [("blockwise", "block_matmul", 6), ("int8_training", "packed_matmul", 6), ("switchback", "packed_matmul", 3)],
)
def test_the_backend_trains_with_other_formats(graphs, device, name, op, count):
    model, x = mlp().to(device), torch.randn(3, 50, 128, device=device)
    eager = results(eager_fp8(model, ["gate", "up", "down"], name), x)
    got, _, report = compile_and_run(model, x, recipe=name)
    assert len(report.converted) == 3
    assert (graphs.forward[f"fp8pass.{op}"], graphs.backward[f"fp8pass.{op}"]) == (3, count)
    assert_close(got, eager, 5e-3)


def test_a_users_own_simulated_recipe_is_marked_in_the_report(graphs):
    e3m2 = Cast(Format(3, 2), block=(1, 16))
    with fp8_warnings() as messages:
        got, want, report = compile_and_run(
            mlp(), torch.randn(9, 128), recipe=Recipe(Matmul(e3m2, e3m2, simulated=True))
        )
    assert 0.04 < error(got["output"], want["output"]) < 0.15
    assert "custom (simulated)" in str(report) and not messages


@pytest.mark.parametrize("name", ["blockwise", "int8_training", "sim_fp8"])
def test_dynamic_token_counts_share_a_graph(graphs, name):
    model = mlp()
    eager = eager_fp8(model, ["gate", "up", "down"], name)
    compiled = torch.compile(model, backend=fp8pass.fp8_backend("", recipe=name), dynamic=True)
    for tokens in (150, 256, 333, 512):
        x = torch.randn(tokens, 128)
        assert_close(results(model, x, call=compiled), results(eager, x), 5e-3)
    assert graphs.count == 1


@pytest.mark.parametrize("name", ["float8", "float8_static", "float8_blockwise"])
def test_a_card_without_fp8_multiplies_by_the_stored_weight_alone(monkeypatch, name):
    monkeypatch.setattr(support, "describe", lambda device: named_gpu("A100"))
    (layer, _), x = frozen_layer(name, "cpu"), torch.randn(9, 384)
    with Ops() as ran:
        y = layer(x)
    assert "packed_matmul" in ran and error(y, F.linear(x, layer.weight, layer.bias)) < 1e-5
    monkeypatch.setattr(support, "describe", lambda device: support.Device("T4", "cuda", (7, 5)))
    with Ops() as ran:
        assert error(layer(x), y) < 1e-5
    assert "widen_slowly" in ran and "packed_matmul" not in ran
