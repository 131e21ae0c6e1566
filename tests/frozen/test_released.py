"""What release e95edcd stored opens whole."""

from pathlib import Path

import pytest
import torch

import fp8pass
from fp8pass.frozen.calibration import still_calibrating
from tests.frozen.released import models
from tests.harness import error

FOLDER = Path(models.__file__).parent


def assert_gives_the_stored_outputs(model):
    expected = torch.load(FOLDER / "expected.pt")
    found = models.outputs(model, expected.pop("x"))
    assert {name: e for name, want in expected.items() if not (e := error(found[name], want)) < 1e-5} == {}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict_loads_strictly(device):
    model = models.build().to(device)
    fp8pass.quantize_(model, models.RECIPES, filter="", exclude=models.SPARED)
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"), assign=device == "meta")
    assert not still_calibrating(model)
    assert_gives_the_stored_outputs(model)


def test_a_pickle_runs_goes_on_calibrating_and_thaws():
    model = torch.load(FOLDER / "model.pickle", weights_only=False)
    assert still_calibrating(model) == ["calibrating"] and model["calibrating"].calls_left == 22
    assert_gives_the_stored_outputs(model)
    fresh = models.build()
    fp8pass.quantize_(fresh, models.RECIPES, filter="", exclude=models.SPARED)
    fresh.load_state_dict(model.state_dict())
    assert_gives_the_stored_outputs(fresh)
    plain, thawed = (dict(m.named_parameters()) for m in (models.build(), fp8pass.dequantize_(model)))
    assert {key: (p.shape, p.requires_grad) for key, p in thawed.items()} == {
        key: (p.shape, p.requires_grad) for key, p in plain.items()
    }
    assert not model["encoder"]._forward_pre_hooks
