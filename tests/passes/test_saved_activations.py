import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8pass
from fp8pass.passes import pipeline
from fp8pass.passes.joint.saved_activations import expose_cast_factors
from fp8pass.passes.post_grad.fusion_plan import is_bare_cast
from tests.harness import Module, assert_fp8, calls, compile_and_run, error, fp8_warnings, op_name, results
from tests.passes.test_fuse_quantize import ACTIVATIONS, WIDTH, decoder, inputs


def saved_for_backward(model, x, backend):
    """Each tensor's dtype and bytes per token and unit of width, leaving out parameters and row statistics."""
    state = {tensor.untyped_storage().data_ptr() for tensor in [*model.parameters(), *model.buffers()]}
    saved = {}

    def pack(tensor):
        if tensor.untyped_storage().data_ptr() not in state and tensor.numel() >= x.numel() / 2:
            saved[tensor.untyped_storage().data_ptr()] = (tensor.dtype, tensor.untyped_storage().nbytes() / x.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        torch.compile(model, backend=backend)(x.requires_grad_())
    return list(saved.values())


@pytest.mark.parametrize("kind", ["own", "Llama"])
@pytest.mark.parametrize(("activations", "expected"), [(None, 24), ("fp8", 17)])
def test_backward_keeps_no_weight_copy_and_nothing_that_it_can_recompute(graphs, kind, activations, expected):
    """Per block: two residuals, q, k, v and attention's output at 10 bytes, and gate and up at 14, or 7 in FP8."""
    backend = fp8pass.fp8_backend("", activations=activations)
    saved = saved_for_backward(decoder(kind).bfloat16(), inputs("cpu"), backend)
    assert sum(size for _, size in saved) == 2 * expected
    assert [size for dtype, size in saved if dtype.itemsize == 1] == ([224 / WIDTH] * 4 if activations else [])


@pytest.mark.parametrize("kind", ["SwiGLU", "fused gate_up", "GELU"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_fp8_activations_change_the_gradients_a_little_and_the_output_not_at_all(graphs, device, kind, dynamic):
    model, x = ACTIVATIONS[kind][0]().to(device, torch.bfloat16), inputs(device)
    plain = results(model, x, call=torch.compile(model, backend=fp8pass.fp8_backend("", when="always")))
    got, want, _ = compile_and_run(model, x, activations="fp8", compile_options={"dynamic": dynamic})
    assert_fp8(got, want, 0.09)
    assert torch.equal(got["output"], plain["output"]) and error(got["input 0"], plain["input 0"]) > 0.005
    assert graphs.kernels("forward")["pointwise:" + " quantize" * (2 if kind == "GELU" else 3)] == 1


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise", "int8_training"])
def test_fp8_activations_are_saved_or_a_warning_says_why_not(graphs, recipe):
    def saved_bytes(activations):
        backend = fp8pass.fp8_backend("", when="always", recipe=recipe, activations=activations)
        saved = saved_for_backward(ACTIVATIONS["GELU"][0]().bfloat16(), inputs("cpu"), backend)
        return sum(size for _, size in saved)

    with fp8_warnings() as messages:
        gain = saved_bytes(None) - saved_bytes("fp8")
    warned = [message for message in messages if f"saves no memory with the recipe '{recipe}'" in message]
    assert (len(warned), gain > 0) == ((0, True) if recipe == "rowwise" else (1, False))


@pytest.mark.parametrize("recipe", ["blockwise", "int8_training"])
@pytest.mark.parametrize(("saved_ops", "recomputed"), [([], 1), ([torch.ops.aten.mm.default], 0)])
def test_a_selective_checkpoint_that_saves_mm_saves_the_matmuls_of_every_recipe(graphs, recipe, saved_ops, recomputed):
    contexts = functools.partial(create_selective_checkpoint_contexts, saved_ops)

    def forward(m, x):
        return checkpoint(lambda x: m.a(x).sin(), x, use_reentrant=False, context_fn=contexts)

    model = Module(forward, a=nn.Linear(128, 128, bias=False)).bfloat16()
    compile_and_run(model, torch.randn(256, 128).bfloat16(), recipe=recipe)
    op = {"blockwise": "fp8pass.block_matmul", "int8_training": "fp8pass.packed_matmul"}[recipe]
    assert (graphs.forward[op], graphs.backward[op]) == (1, 2 + recomputed)


@pytest.mark.parametrize("recipe", ["rowwise_fp8_wgrad", "tensorwise"])
def test_the_fuser_takes_back_every_factor_that_was_exposed(graphs, monkeypatch, recipe):
    """`grad_weight` gives X's cast a factor that one pass must recognise, and another must fold in again."""
    exposed = []

    def expose_and_count(graph):
        expose_cast_factors(graph)
        exposed.extend(node.args[0][0].meta["val"].shape[-1] for node in graph.nodes if is_bare_cast(node))

    table = [p._replace(run=expose_and_count) if p.run is expose_cast_factors else p for p in pipeline.PIPELINE]
    monkeypatch.setattr(pipeline, "PIPELINE", table)
    got, want, _ = compile_and_run(ACTIVATIONS["GELU"][0]().bfloat16(), inputs("cpu"), recipe=recipe)
    assert_fp8(got, want)
    assert sorted(exposed) == [WIDTH, 96]  # each layer's input, and no gradient or weight
    assert graphs.backward["fp8pass.fused_transpose"] == 2
    backward = calls(graphs.modules["backward"][0])
    factors = [user for node in backward if op_name(node) == "fp8pass.balance" for user in node.users]
    assert factors and not any(op_name(reader) == "mul.Tensor" for factor in factors for reader in factor.users)


def test_a_layer_norms_output_is_recomputed_although_only_the_forward_reads_its_bias(graphs):
    model = Module(lambda m, x: m.a(m.norm(x)), norm=nn.LayerNorm(WIDTH), a=nn.Linear(WIDTH, WIDTH)).bfloat16()
    saved = saved_for_backward(model, inputs("cpu"), fp8pass.fp8_backend("", when="always"))
    assert saved == [(torch.bfloat16, 2)]
