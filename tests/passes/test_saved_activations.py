import pytest
import torch

import fp8pass
from tests.harness import assert_fp8, compile_and_run, error, results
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
