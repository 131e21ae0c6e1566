import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear

import fp8pass
from fp8pass.layers import structure
from fp8pass.layers.structure import Structure, is_plain_linear
from tests import zoo
from tests.harness import ONE_MATMUL, QUANTIZED, error


@pytest.mark.parametrize(
    ("kind", "heads"),
    [
        ("RobertaForSequenceClassification", ["classifier.dense", "classifier.out_proj"]),
        ("RobertaForMaskedLM", ["lm_head.dense", "lm_head.decoder"]),
        ("BertForSequenceClassification", ["classifier"]),
    ],
)
def test_every_layer_of_a_head_is_a_head(kind, heads):
    model = getattr(hf, kind)(getattr(hf, kind).config_class(**zoo.TEXT))
    assert [name for name, layer in Structure(model).layers.items() if layer.role == "head"] == heads


def test_a_parent_is_searched_for_experts_once_however_many_children_it_has(monkeypatch):
    searched, search = [], structure._expert_counts
    monkeypatch.setattr(structure, "_expert_counts", lambda module: searched.append(module) or search(module))
    model = nn.Sequential(*(nn.Linear(8, 4, device="meta") for _ in range(50)))
    assert len(Structure(model).layers) == 50 and searched == [model]


class Functional(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, bias=self.bias)


class Inherited(FalconLinear):
    def forward(self, x):
        return super().forward(x)


class Doubled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias) * 2


class DropsBias(nn.Linear):
    def forward(self, x):
        return x @ self.weight.t()


class Untransposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


class Switchable(nn.Linear):
    scale = None

    def forward(self, x):
        return super().forward(x if self.scale is None else x * self.scale)


class AboveSwitchable(Switchable):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", [FalconLinear, Functional, Inherited])
def test_a_subclass_that_spells_a_linear_is_converted(kind, bias):
    layer, x = kind(64, 32, bias=bias), torch.randn(8, 64)
    want = layer(x)
    assert QUANTIZED < error(fp8pass.convert_linears_to_fp8(layer, filter="", multi_kernel=False)(x), want) < ONE_MATMUL


@pytest.mark.parametrize("kind", [Doubled, DropsBias, Untransposed, Switchable, AboveSwitchable])
def test_a_subclass_that_may_do_anything_else_is_not_plain(kind):
    assert not is_plain_linear(kind(32, 32))
