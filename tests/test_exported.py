import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fp8pass
from tests.harness import Net, assert_close, block_layers, count_ops, eager_fp8, error, results

TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "dynamic export": lambda model, x: torch.export.export(
        model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)
    ).module(),
    "make_fx": lambda model, x: make_fx(model, pre_dispatch=True)(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_exported_graphs_are_rewritten_by_name_and_train(tracer):
    model, x = Net(), torch.randn(20, 32)
    exact = results(eager_fp8(model, block_layers(1)), x)
    gm = TRACERS[tracer](model, x)
    assert fp8pass.rewrite(gm, r"blocks\.1", model=model if tracer == "make_fx" else None) is gm
    assert (count_ops(gm)["linear"], count_ops(gm)["fp8pass.linear"]) == (3, 2)
    assert gm.meta["fp8pass"].converted == block_layers(1)
    assert_close(results(model, x, call=gm), exact, 1e-5)


def test_lifted_parameters_are_named_too_and_the_head_is_spared_by_default():
    model, x = Net(), torch.randn(20, 32)
    gm = fp8pass.rewrite(torch.export.export(model, (x,)).graph_module, model=model)
    assert gm.meta["fp8pass"].converted == block_layers(0, 1)
    assert error(gm(*model.parameters(), x)[0], eager_fp8(model, block_layers(0, 1))(x)) < 1e-5
    assert "head" in fp8pass.rewrite(TRACERS["export"](model, x)).meta["fp8pass"].skipped["head"]


def test_a_graph_that_cannot_be_rewritten_says_what_can():
    with pytest.raises(TypeError, match=r"pass .module\(\)"):
        fp8pass.rewrite(torch.export.export(Net(), (torch.randn(2, 32),)))
    with pytest.raises(ValueError, match="records no shapes"):
        fp8pass.rewrite(torch.fx.symbolic_trace(Net()))
    with pytest.warns(fp8pass.Fp8Warning, match="selects no layer"):
        fp8pass.rewrite(TRACERS["export"](Net(), torch.randn(2, 32)), "layers")
