"""What code that walks a frozen model's parameters or state dict finds, and can do."""

import copy
import io
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

import fp8pass
from fp8pass import dequantize_, quantize_
from fp8pass.frozen.tensor import FrozenTensor
from tests.harness import Module, Net, error

X = torch.randn(6, 32, generator=torch.Generator().manual_seed(3))
SOME_RECIPES = ["float8", "float8_static", "int4_wo"]


def frozen(recipe="float8"):
    model = Net()
    quantize_(model, recipe)
    if model.blocks[0].a.calibrating:
        with fp8pass.calibrate(model):
            model(X)
    return model


def bits(model):
    return [part.clone() for p in model.parameters() if isinstance(p, FrozenTensor) for part in p.parts]


def assert_same_bits(model, want):
    assert want and all(torch.equal(*pair) for pair in zip(bits(model), want, strict=True))


def test_parameters_keep_their_names_order_shapes_and_dtypes():
    def listed(model):
        return [(name, p.shape, p.dtype, isinstance(p, nn.Parameter)) for name, p in model.named_parameters()]

    model = frozen("int4_wo")
    assert listed(model) == listed(Net()) and list(model.state_dict()) == list(Net().state_dict())
    assert model.blocks[0].a.weight is next(model.parameters()) and not model.blocks[0].a.weight.requires_grad


def test_memory_is_counted_as_it_is_stored():
    weight = frozen().blocks[0].a.weight
    assert weight.numel() * weight.element_size() == weight.untyped_storage().nbytes() + 4 * 64 == weight.nbytes
    assert frozen("int4_wo").blocks[0].a.weight.element_size() == 0.5 + 4 / 32 + 2 / 64  # groups and factors in bf16
    assert weight.untyped_storage().data_ptr() == weight.detach().untyped_storage().data_ptr() != 0


def by_parameter(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.bfloat16)


def by_state_dict(model):
    model.load_state_dict({key: value.bfloat16() for key, value in model.state_dict().items()}, assign=True)


def in_inference_mode(model):
    with torch.inference_mode():
        model.bfloat16()


@pytest.mark.parametrize("recipe", SOME_RECIPES)
@pytest.mark.parametrize("cast", [by_parameter, by_state_dict, in_inference_mode, lambda m: m.type(torch.bfloat16)])
@torch.no_grad()
def test_any_cast_changes_the_dtype_and_keeps_the_bits(recipe, cast):
    model = frozen(recipe)
    want, stored = model(X), bits(model)
    cast(model)
    assert_same_bits(model, stored)
    assert model.blocks[0].a.weight.dtype == torch.bfloat16 and error(model(X.bfloat16()), want) < 0.05


def test_a_weight_that_something_refers_to_moves_and_keeps_its_identity(device):
    model = frozen()
    weight = weakref.ref(model.blocks[0].a.weight)
    model.to(device, torch.bfloat16).share_memory()
    assert model.blocks[0].a.weight is weight() and {part.device.type for part in weight().parts} == {device}


@pytest.mark.parametrize("recipe", SOME_RECIPES)
def test_a_saved_state_dict_fills_a_frozen_an_empty_or_a_plain_model(recipe):
    model, file = frozen(recipe), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    for other in (frozen(recipe), frozen(recipe).to("meta").to_empty(device="cpu")):
        other.load_state_dict(state)
        assert torch.equal(other(X), model(X))
    (plain := Net()).load_state_dict(state, strict=recipe != "float8_static")
    assert type(plain.blocks[0].a.weight) is nn.Parameter and torch.equal(plain(X), dequantize_(model)(X))


@pytest.mark.parametrize("recipe", SOME_RECIPES)
@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.99)}], ids=["SWA", "EMA"])
def test_an_average_follows_what_is_trained_and_leaves_the_rest(recipe, options):
    model = frozen(recipe)
    average, start = swa_utils.AveragedModel(model, **options), model.head.bias.detach().clone()
    for _ in range(3):
        average.update_parameters(model)
        model.head.bias.data += 1
    assert_same_bits(average, bits(model))
    assert (start < average.module.head.bias).all() and (average.module.head.bias < model.head.bias).all()


REFUSED = {
    "requires_grad_": lambda model: model.requires_grad_(True),
    "requires_grad": lambda model: setattr(model.blocks[0].a.weight, "requires_grad", True),
    "copy_": lambda model: model.blocks[0].a.weight.data.copy_(torch.ones(64, 32)),
    "a chunk": lambda model: model.blocks[0].a.weight.chunk(2)[1].zero_(),
    "init": lambda model: model.blocks[0].a.reset_parameters(),
    "another format": lambda model: setattr(model.blocks[0].a, "weight", frozen("int8").blocks[0].a.weight),
    "a kernel": lambda model: model.blocks[0].a.weight.data_ptr(),
    "a kernel on a view": lambda model: model.blocks[0].a.weight.t().data_ptr(),
    "safetensors": lambda model: safetensors.torch.save(model.state_dict()),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_work_is_refused_by_name_and_changes_nothing(kind):
    model = frozen()
    stored = bits(model)
    with pytest.raises(RuntimeError, match=r"frozen by fp8pass.*dequantize_"):
        REFUSED[kind](model)
    assert_same_bits(model, stored)


def test_contiguous_gives_values_that_a_kernel_or_a_file_can_read():
    model = frozen()
    weight, stored = model.blocks[0].a.weight, bits(model)
    written = safetensors.torch.load(safetensors.torch.save({"weight": weight.contiguous()}))
    assert weight.t().contiguous().data_ptr() and torch.equal(written["weight"], weight)
    weight.data = weight.data.contiguous()
    assert_same_bits(model, stored)


def test_a_copy_of_a_weight_is_as_free_as_any_tensor():
    weight = frozen().blocks[0].a.weight
    values, doubled, through_data, filled = weight + 0, weight.clone(), weight.double(), torch.empty_like(weight)
    doubled *= 2
    through_data.data.mul_(2)
    nn.init.ones_(filled)
    trained = nn.Parameter(weight.detach().clone())
    trained.sum().backward()
    assert torch.equal(doubled, 2 * values) and error(through_data, 2 * values) < 1e-6 and (filled == 1).all()
    assert torch.equal(trained.grad, filled) and torch.equal(trained, values) and torch.equal(weight, values)
    assert type(weight.new_zeros(5, 32)) is torch.Tensor


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_ops_and_views_read_the_values(mode):
    model = frozen("int4_wo")
    weight, values = model.blocks[0].a.weight, dequantize_(copy.deepcopy(model)).blocks[0].a.weight.detach()
    reads = [
        lambda w: F.linear(X, w),
        lambda w: torch.cat([w, w.chunk(2)[1]]),
        lambda w: w.data.t()[3:].norm(dim=1),
        lambda w: w.to(torch.float64)[5] + 0,
        lambda w: w.flatten().contiguous() * 1,
    ]
    with mode():
        assert all(error(read(weight), read(values)) < 1e-6 for read in reads)


def test_a_loop_over_experts_dequantizes_each_once(monkeypatch):
    model = Module(None, up=nn.Parameter(torch.randn(4, 96, 32)), num_experts=4)
    quantize_(model, "float8_blockwise")
    whole, compute, sizes = model.up + 0, FrozenTensor.compute, []
    monkeypatch.setattr(FrozenTensor, "compute", lambda self: sizes.append(len(self)) or compute(self))
    assert torch.equal(torch.stack(list(model.up)), whole) and torch.equal(model.up[-2], whole[2]) and sizes == [1] * 5


def test_functional_call_takes_frozen_or_plain_weights():
    model, other, plain = frozen(), frozen(), Net()
    for source in (other, plain):
        assert torch.equal(torch.func.functional_call(model, dict(source.named_parameters()), X), source(X))


def test_compiled_code_takes_the_parts_as_plain_static_inputs_and_follows_a_new_weight():
    def forward(m, x):
        return m.layer(x.to(m.layer.weight.dtype)) + F.linear(x, m.layer.weight)

    def backend(gm, inputs):
        seen.append(
            [(type(value), node.meta["tensor_dict"]) for node, value in zip(gm.graph.nodes, inputs, strict=False)]
        )
        return gm

    model, seen = Module(forward, layer=nn.Linear(32, 16, bias=False)), []
    quantize_(model, filter="")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(2):
        assert torch.equal(compiled(X), model(X))
        model.load_state_dict({"layer.weight": torch.randn(16, 32)}, assign=True)
    ((*inputs,),) = seen
    assert {kind for kind, _ in inputs} == {torch.Tensor} and sum(bool(static) for _, static in inputs) == 2


def test_compiled_code_may_look_for_the_dtype_among_the_parameters():
    def forward(m, x):
        return m.layer(x.to(next(p.dtype for p in m.parameters() if p.is_floating_point())))

    quantize_(model := Module(forward, layer=nn.Linear(32, 16).bfloat16()), filter="")
    assert torch.compile(model, backend="eager", fullgraph=True)(X).dtype == torch.bfloat16
