"""Balanced and rotated columns lower the error, and a layer that has them is still an ordinary frozen one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8pass
from fp8pass.frozen.states import pack
from tests.harness import error


def uneven(recipe=None, device="cpu", width=160):
    """Return a layer whose small columns meet large inputs, as a language model's do, and such inputs."""
    torch.manual_seed(0)
    layer, x = nn.Linear(width, 96), torch.randn(40, width)
    layer.weight.data[:, ::20] /= 10
    x[:, ::20] *= 10
    if recipe:
        fp8pass.quantize_(layer.to(device), recipe, filter="")
    return layer.to(device), x.to(device)


@pytest.mark.parametrize(("recipe", "most"), [("int4_wo", 0.12), ("int4_w4a4", 0.2)])
def test_the_error_is_under_half_of_the_former_recipes(recipe, most, device):
    plain, x = uneven(device=device)
    new, old = (error(uneven(name, device)[0](x), plain(x)) for name in (recipe, f"{recipe}_v1"))
    assert 0.03 < new < min(most, old / 2)


@pytest.mark.parametrize("recipe", ["int4_wo", "int4_w4a4", "w4a16"])
def test_the_weight_and_the_gradient_have_the_plain_layers_columns(recipe, device):
    (layer, x), plain = uneven(recipe, device), uneven(device=device)[0]
    assert 0.05 < error(layer.weight.clone(), plain.weight) < 0.12
    [got] = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)
    assert error(got, layer.weight.sum(0).expand_as(x)) < 1e-3
    compiled = torch.compile(lambda x: (layer(x), F.linear(x, layer.weight)), backend="aot_eager", fullgraph=True)(x)
    assert error(compiled[0], layer(x)) < 1e-2 and error(compiled[1], F.linear(x, layer.weight.clone())) < 1e-3


@pytest.mark.parametrize("spoiled", [0.0, torch.nan])
def test_a_dead_column_or_a_nan_spoils_no_other_row(spoiled):
    layer, x = uneven()
    layer.weight.data[:, 3], layer.weight.data[0] = 0, spoiled
    want = layer(x)
    fp8pass.quantize_(layer, "int4_wo", filter="")
    assert error(layer(x)[:, 1:], want[:, 1:]) < 0.12 and layer(x)[:, 0].isnan().all() == (spoiled != 0)


@pytest.mark.parametrize("form", ["tensors", "bytes"])
@pytest.mark.parametrize("recipe", ["int4_wo", "int4_w4a4"])
def test_a_state_dict_of_the_former_recipe_computes_what_it_did(recipe, form):
    (old, x), (new, _) = uneven(f"{recipe}_v1"), uneven(recipe)
    state = old.state_dict()
    new.load_state_dict(state if form == "tensors" else state | {"weight": pack(old.weight.parts)})
    assert torch.equal(new(x), old(x)) and new.recipe == old.recipe


def test_a_former_file_keeps_its_values_under_the_new_recipe(tmp_path):
    fp8pass.save(old := uneven("int4_wo_v1")[0], tmp_path)
    report = fp8pass.load_(new := uneven()[0], tmp_path, recipe="int4_wo", filter="")
    assert not report.notes and new.recipe.name == "int4_w4a16_wo" and torch.equal(new.weight.clone(), old.weight)


def test_its_own_values_are_not_rounded_again():
    layer, _ = uneven("int4_wo")
    before = copy.deepcopy(layer.weight.parts)
    layer.load_state_dict({key: value.contiguous() + 0 for key, value in layer.state_dict().items()})
    assert all(map(torch.equal, layer.weight.parts, before))
