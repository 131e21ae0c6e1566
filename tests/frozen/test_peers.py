"""Errors beside those of torchao and bitsandbytes, on the same weights and inputs."""

import copy

import pytest
import torch
from torch import nn

from fp8pass import get_recipe, quantize_
from tests.harness import error


@pytest.fixture
def case():
    """A layer and an input with heavy tails, as trained models have."""
    layer, tails = nn.Sequential(nn.Linear(512, 256, bias=False)), torch.distributions.StudentT(5.0)
    layer[0].weight.data = tails.sample((256, 512)) / 30
    x = tails.sample((64, 512))
    return layer.requires_grad_(False), x, layer(x)


def our_error(case, recipe):
    layer, x, want = copy.deepcopy(case)
    assert quantize_(layer, recipe, filter="").converted == ["0"]
    return error(layer(x), want)


def torchao_configs(ao):
    groups = {"weight_dtype": torch.int4, "granularity": ao.PerGroup(32), "mapping_type": ao.MappingType.ASYMMETRIC}
    quiet = {"set_inductor_config": False}
    return {
        "float8_wo": ao.Float8WeightOnlyConfig(**quiet),
        "int8_wo": ao.Int8WeightOnlyConfig(**quiet),
        get_recipe("int8_wo", group_size=64): ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64), **quiet),
        "int8": ao.Int8DynamicActivationInt8WeightConfig(**quiet),
        "int4_wo": ao.IntxWeightOnlyConfig(**groups),
        "int4": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    }


def test_torchao(case):
    ao = pytest.importorskip("torchao.quantization")
    for recipe, config in torchao_configs(ao).items():
        layer, x, want = copy.deepcopy(case)
        ao.quantize_(layer, config)
        assert 0.8 < our_error(case, recipe) / error(layer(x), want) < 1.05, recipe


@pytest.mark.parametrize(("recipe", "threshold"), [("int8", 0.0), ("llm_int8", 6.0)])
def test_bitsandbytes(case, recipe, threshold):
    bnb = pytest.importorskip("bitsandbytes")
    layer, x, want = case
    theirs = bnb.nn.Linear8bitLt(512, 256, bias=False, has_fp16_weights=False, threshold=threshold)
    theirs.load_state_dict(layer[0].state_dict())
    theirs = theirs.to("cpu").eval()  # moving it quantizes the weight; in training a CPU leaves the input alone
    assert 0.8 < our_error(case, recipe) / error(theirs(x), want) < 1.05
