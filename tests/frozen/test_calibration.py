import copy

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass import calibrate, get_recipe, quantize_
from fp8pass.frozen.calibration import still_calibrating
from tests.harness import Module, Net, error, fp8_warnings


def static(recipe="float8_static", **options):
    layer = nn.Linear(32, 32, bias=False)
    quantize_(layer, get_recipe(recipe, **options), filter="")
    return layer


def reach(layer):
    return layer.frozen_weight().tensors["input_scale"].item() * 448


def test_the_first_24_calls_set_the_scale_and_later_values_saturate():
    layer, ones = static(), torch.ones(2, 32)
    for size in [1, 30, *[2] * 21, 50]:
        assert still_calibrating(layer) == [""]
        layer(ones * size)
    assert not still_calibrating(layer) and reach(layer) == pytest.approx(50)
    assert torch.equal(layer(ones * 1000), layer(ones * 50)) and reach(layer) == pytest.approx(50)


def test_calibrate_counts_only_its_own_calls_however_many():
    layer, ones = static(calibration_calls=2), torch.ones(2, 32)
    layer(ones * 1000)
    with calibrate(layer), torch.inference_mode():
        for size in (1, 2, 3, torch.inf, 7, 4):
            layer(ones * size)
    layer(ones * 1000)
    assert reach(layer) == pytest.approx(7)


def test_an_error_inside_keeps_the_earlier_calibration():
    layer = static(calibration_calls=1)
    layer(torch.ones(2, 32))
    with pytest.raises(KeyError), calibrate(layer):
        layer(torch.ones(2, 32) * 9)
        raise KeyError
    assert reach(layer) == pytest.approx(1) and not still_calibrating(layer)


def test_layers_that_no_call_reached_are_named():
    model = Module(lambda m, x: m.used(x), used=static(), idle=static())
    with fp8_warnings() as messages, calibrate(model):
        model(torch.randn(2, 32))
    assert still_calibrating(model) == ["idle"] and "(idle)" in messages[0]
    with pytest.raises(ValueError, match="no layer to calibrate"), calibrate(Net()):
        pass


def test_a_copy_calibrates_on_its_own_and_a_state_dict_carries_the_result():
    layer, fresh = static(), static()
    twin = copy.deepcopy(layer)
    with calibrate(twin):
        twin(torch.ones(2, 32) * 3)
    fresh.load_state_dict(twin.state_dict())
    assert reach(layer) == 0 and reach(fresh) == pytest.approx(3) and not still_calibrating(fresh)


def test_outlier_columns_are_fixed_once():
    layer, x = static("llm_int8_static"), torch.randn(50, 32)
    known, new = x.clone(), x.clone()
    known[:, 3], new[:, 9] = 500, 500
    with calibrate(layer):
        layer(known)
    residuals = [(layer(inputs) - inputs @ layer.weight.t()).norm() for inputs in (known, new)]
    assert residuals[1] > 30 * residuals[0]


def test_calibration_under_compile_takes_one_more_graph(graphs, device):
    model = Net().to(device)
    quantize_(model, get_recipe("float8_static", calibration_calls=5))
    eager, backend = copy.deepcopy(model), fp8pass.fp8_backend(model=model)
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    with torch.no_grad():
        for size in (1, 2, 3, 2, 1, 1, 9, 1):
            x = torch.randn(8, 32, device=device) * size
            assert error(model(x), eager(x)) < 0.02
    assert graphs.count == 2 and graphs.forward["fp8pass.observe"] == 2
    assert reach(model.blocks[0].a) == reach(eager.blocks[0].a) and not still_calibrating(model)


@pytest.mark.parametrize("recipe", ["float8_static", "llm_int8_static"])
def test_a_warm_up_on_zeros_calibrates_no_layer_though_later_ones_see_biases(recipe):
    model, x = Net(), torch.randn(8, 32)
    want = model(x)
    quantize_(model, recipe)
    for _ in range(30):
        assert model(x * 0).isfinite().all()
    with fp8_warnings() as messages, calibrate(model):
        model(x * 0)
    assert len(still_calibrating(model)) == 4 and "4 layers" in messages[0] and "only on zeros" in messages[0]
    assert not any(buffer.any() for buffer in model.buffers()) and error(model(x), want) < 0.05


def test_heavy_saturation_is_named_once_for_each_calibration(device):
    model, x = Net().to(device), torch.randn(64, 32, device=device)
    quantize_(model, "float8_static")
    for _ in range(2):
        with fp8_warnings() as messages:
            with calibrate(model):
                model(x)
            model(x * 1.3)
            assert not messages
            for _ in range(3):
                model(x * 20)
        assert len(messages) == 1 and "blocks.0.a reaches" in messages[0] and "is clipped" in messages[0]
