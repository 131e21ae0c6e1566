"""Models under a `device_map`. With `force_hooks`, accelerate hooks modules on one CPU as it does on several GPUs."""

import contextlib
import copy

import pytest
import torch
from accelerate import cpu_offload, dispatch_model
from accelerate.hooks import remove_hook_from_submodules
from torch import nn

import fp8pass
from fp8pass.frozen import experts
from fp8pass.ops.linear import eager_frozen
from tests.experts import family, routed_batch
from tests.frozen.test_libraries import TOKENS
from tests.frozen.test_pretrained import assert_same_bits, plain


def spread(model):
    return dispatch_model(model, {name: "cpu" for name, _ in model.named_children()}, force_hooks=True)


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
@pytest.mark.parametrize("unhooked", [False, True], ids=["hooked", "hooks removed"])
@torch.no_grad()
def test_a_hooked_model_is_frozen_loaded_and_thawed_like_any_other(kind, unhooked, tmp_path):
    source = plain(kind)
    quantized, loaded = spread(copy.deepcopy(source)), spread(plain(kind))
    assert hasattr(loaded.model.layers[0].self_attn.q_proj, "_hf_hook")
    if unhooked:
        remove_hook_from_submodules(loaded)
    for model in (source, quantized):
        fp8pass.quantize_(model)
    fp8pass.save(source, tmp_path)
    fp8pass.load_(loaded, tmp_path)
    want, thawed = source(TOKENS).logits, fp8pass.dequantize_(copy.deepcopy(source))(TOKENS).logits
    assert not torch.equal(want, thawed)
    for model in (quantized, loaded):
        assert_same_bits(model, source)
        assert torch.equal(model(TOKENS).logits, want)
        assert torch.equal(fp8pass.dequantize_(model)(TOKENS).logits, thawed)


@torch.no_grad()
def test_an_offloaded_model_is_not_dequantized_and_still_runs():
    fp8pass.quantize_(model := plain())
    want = cpu_offload(model, "cpu")(TOKENS).logits
    with pytest.raises(ValueError, match="is offloaded"):
        fp8pass.dequantize_(model)
    assert torch.equal(model(TOKENS).logits, want)


@torch.no_grad()
def test_a_second_gpu_is_made_current_for_the_prepared_launches(monkeypatch):
    fp8pass.quantize_(layer := nn.Linear(32, 16), filter="")
    fp8pass.quantize_(block := family("Mixtral"), filter=r"\.experts")
    batch, current, launched = routed_batch(5), [0], []

    @contextlib.contextmanager
    def using(device):
        current.append(1)
        yield
        current.pop()

    def launch(x, *operands):
        launched.append(current[-1])
        return x

    monkeypatch.setattr(eager_frozen, "linear", launch)
    monkeypatch.setattr(experts, "FROZEN_EXPERTS", launch)
    with monkeypatch.context() as card:  # every tensor is on GPU 1, and GPU 0 is current
        card.setattr(torch.Tensor, "is_cuda", True)
        card.setattr(torch.Tensor, "get_device", lambda tensor: 1)
        card.setattr(torch.cuda, "device", using)
        card.setattr(torch.cuda, "current_device", lambda: current[-1])
        card.setattr(torch._C, "_cuda_getDevice", lambda: current[-1], raising=False)
        layer(torch.randn(4, 32))
        block.block.experts(*batch)
    assert (launched, current) == ([1, 1], [0])
