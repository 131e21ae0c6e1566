"""`load_` gives what `load_state_dict` gives for a model that changes its state dicts."""

import pytest
import torch
from torch import nn

from fp8pass import load_, save
from tests.checkpoint.cases import E4M3, bits, refused, write


def transpose(module, state, prefix, *others):
    state[prefix + "weight"] = state[prefix + "weight"].t().contiguous()


class Overriding(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *others):
        transpose(self, state := dict(state), prefix)
        super()._load_from_state_dict(state, prefix, *others)


def transpose_in_place(module, keys):
    module.weight.data = module.weight.data.t().contiguous()


def build(way):
    layer = (Overriding if way == "override" else nn.Linear)(16, 16)
    layer.register_state_dict_post_hook(transpose)
    if way == "before":
        layer.register_load_state_dict_pre_hook(transpose)
    elif way == "after":
        layer.register_load_state_dict_post_hook(transpose_in_place)
    return nn.Sequential(nn.BatchNorm1d(16), layer)


@pytest.mark.parametrize("way", ["before", "override", "after"])
def test_a_state_dict_file_and_our_own_both_give_the_model_back(way, tmp_path):
    save(source := build(way), tmp_path / "ours")
    for path in (write(tmp_path, source.state_dict()), tmp_path / "ours"):
        load_(model := build(way), path)
        assert torch.equal(model[1].weight, source[1].weight) and bits(model) == bits(source)


def test_weights_are_frozen_after_the_hooks(tmp_path):
    load_(model := build("before"), write(tmp_path, (source := build("before")).state_dict()), recipe="int8_wo")
    assert model[1].recipe and torch.allclose(model[1].weight, source[1].weight, atol=2e-3)


def test_a_hook_that_scales_cannot_follow_is_refused(tmp_path):
    state = build("before").state_dict()
    state |= {"1.weight": state["1.weight"].to(E4M3), "1.weight_scale": torch.ones(16, 1)}
    with refused(model := build("before"), "the load_state_dict hook of '1' fails on"):
        load_(model, write(tmp_path, state))
