"""The code that Inductor generates for a layer of experts."""

import pytest
import torch

import fp8pass
from tests.experts import Routed, family, routed_batch
from tests.harness import assert_fp8, results


@pytest.mark.slow
def test_a_trained_layer_launches_its_kernels_directly_for_any_token_count(fake_cuda):
    model, batch = Routed().bfloat16(), routed_batch(150)
    fake_cuda.build = False
    compiled = torch.compile(model, backend=fp8pass.fp8_backend("", when="always"), fullgraph=True)

    def call(*inputs):
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        return compiled(*inputs)

    assert_fp8(results(model, *batch, call=call), results(model, *batch))
    forward, backward = fake_cuda.launches("forward"), fake_cuda.launches("backward")
    assert (forward["route"], forward["expert_matmul"], forward["activate"], forward["combine"]) == (1, 2, 1, 1)
    assert (backward["expert_matmul"], backward["expert_wgrad"], backward["transpose_tiles"]) == (2, 2, 4)
    assert not fake_cuda.python_calls("forward") + fake_cuda.python_calls("backward")
    assert not any(graph.mutated_inputs for graph in fake_cuda.compiled)  # which would rule CUDA graphs out


def test_a_frozen_layer_is_two_matmuls_and_four_small_kernels(fake_cuda):
    model = family("Mixtral", 128, 128)
    fp8pass.quantize_(model, "float8_blockwise", filter="experts")
    fake_cuda.build = False
    with torch.no_grad():
        torch.compile(model, backend=fp8pass.fp8_backend(), fullgraph=True)(torch.randn(1, 1, 128).bfloat16())
    launches = fake_cuda.launches("forward")
    assert (launches["expert_matmul"], launches.total()) == (2, 6)
    assert not fake_cuda.python_calls("forward")
