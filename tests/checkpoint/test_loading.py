"""What load_ makes of a model: its options, meta tensors, ties, wrappers and conversions."""

import pytest
import torch
from torch import nn

from fp8pass import Fp8Warning, dequantize_
from fp8pass.checkpoint import load_, loading, save
from fp8pass.frozen.targets import count_bytes
from tests.checkpoint.cases import E4M3, LAYERS, Net, bits, frozen, meta, refused, values, write
from tests.harness import error


@pytest.fixture
def plain(tmp_path):
    model = Net().bfloat16()
    return model, write(tmp_path / "plain", model.state_dict())


@pytest.mark.parametrize("recipe", ["float8", "float8_blockwise", {"blocks.0": "int4_wo", "": "int8"}])
def test_quantizing_while_reading_equals_quantizing_afterwards(recipe, plain, device):
    model, file = plain
    report = load_(other := meta(), file, recipe=recipe, exclude="1.2", device=device)
    assert bits(other) == bits(frozen(recipe, model, exclude="1.2", device=device))
    assert report.converted == LAYERS[:3] and report.skipped[LAYERS[3]] == "excluded"
    assert report.bytes_after == count_bytes(model)
    assert {tensor.device.type for tensor in other.state_dict().values()} == {device}


def test_no_more_than_one_plain_weight_is_ever_in_memory(plain, monkeypatch):
    model, freeze, seen = meta(), loading.freeze, []

    def spy(*args):
        seen.append(
            [
                name
                for name in LAYERS
                if not hasattr(layer := model.get_submodule(name), "recipe") and layer.weight.is_meta
            ]
        )
        return freeze(*args)

    monkeypatch.setattr(loading, "freeze", spy)
    load_(model, plain[1], recipe="float8")
    assert seen == [LAYERS[index:] for index in range(4)]


@pytest.mark.gpu
def test_the_peak_is_the_quantized_size_plus_one_block(tmp_path):
    def build():
        return nn.Sequential(*(nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))) for _ in range(4)))

    file = write(tmp_path, {k: torch.ones(v.shape, dtype=torch.bfloat16) for k, v in meta(build).state_dict().items()})
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    report = load_(model := meta(build), file, recipe="float8", filter="", device="cuda")
    assert torch.cuda.max_memory_allocated() - start <= report.bytes_after + 4 * 4096 * 4096 * 2
    load_(model, file, recipe="int8", filter="", device="cuda", offload=True)
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}


@pytest.mark.parametrize(
    ("build", "option", "want"),
    [
        (meta, None, torch.bfloat16),
        (lambda: meta().half(), None, torch.float16),
        (Net, None, torch.float32),
        (Net, torch.float16, torch.float16),
        (meta, torch.float32, torch.float32),
    ],
)
def test_the_dtype_is_the_option_s_or_the_model_s_or_the_file_s(build, option, want, plain):
    load_(model := build(), plain[1], recipe="float8", dtype=option)
    assert {model.embed.weight.dtype, model.blocks[0][1].weight.dtype, model().dtype} == {want}
    assert model.steps.dtype == torch.int64 and model.steps == plain[0].steps


def test_real_parameters_keep_their_identity_and_inference_mode_leaves_no_trace(plain):
    before = list((model := Net().bfloat16()).parameters())
    with torch.inference_mode():
        load_(model, plain[1])
        load_(other := meta(), plain[1], recipe="float8")
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True)) and bits(model) == bits(plain[0])
    other().sum().backward()
    assert other.embed.weight.grad.any()


def test_a_frozen_model_quantizes_plain_weights_as_before(plain):
    load_(model := frozen("int8", exclude="1.2"), plain[1])
    assert bits(model) == bits(frozen("int8", plain[0], exclude="1.2"))
    assert (
        load_(model, plain[1], recipe="int4_wo").converted == LAYERS
        and model.blocks[0][1].recipe.name == "int4_w4a16_wo"
    )


def test_a_recipe_on_a_quantized_file_requantizes_only_if_it_must(tmp_path):
    save(model := frozen("float8_static"), tmp_path)
    want = values(model.blocks[0][1])
    for recipe in ("float8", "float8_weight_only", "float8_static"):
        other = meta()
        assert not load_(other, tmp_path, recipe=recipe).notes
        assert other.blocks[0][1].recipe.name == recipe and torch.equal(values(other.blocks[0][1]), want)
    with pytest.warns(Fp8Warning, match="2 layers were quantized a second time"):
        report = load_(other, tmp_path, recipe={"blocks.0": "int8_wo"})
    assert [d.precision for d in report.decisions] == ["int8_w8a16_wo"] * 2 + ["float8_static"] * 2 + ["unchanged"]
    assert 0 < error(values(other.blocks[0][1]), want) < 0.01


def test_layers_that_may_not_or_cannot_be_frozen_are_dequantized(tmp_path):
    class Custom(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    save(model := frozen(), tmp_path)
    other = Net().bfloat16()
    other.blocks[0][1].__class__ = Custom
    report = load_(other, tmp_path, filter="blocks.0")
    assert report.converted == [LAYERS[1]]
    assert report.skipped[LAYERS[0]].startswith("dequantized: Custom has a forward of its own")
    assert report.skipped[LAYERS[2]] == "dequantized: not matched by the filter"
    assert bits(dequantize_(other)) == bits(dequantize_(model))


def test_a_recipe_that_freezes_nothing_warns(plain):
    with pytest.warns(Fp8Warning, match="no layer was frozen.*not matched by the filter"):
        load_(meta(), plain[1], recipe="float8", filter="nothing")


def test_ties(plain, tmp_path):
    state = plain[0].state_dict()
    file = write(tmp_path, {key: value for key, value in state.items() if key != "embed.weight"})
    report = load_(model := meta(), file, recipe="float8", filter="")
    assert model.head.weight is model.embed.weight and torch.equal(model.embed.weight, state["head.weight"])
    assert "tied" in report.skipped["head"]
    with refused(model, "'head.weight' differs from .*'embed.weight', but the model ties them"):
        load_(model, write(tmp_path, state | {"head.weight": state["head.weight"] * 2}))


def test_missing_extra_and_misshapen_tensors(plain, tmp_path):
    state, model = plain[0].state_dict(), Net().bfloat16()
    with refused(wider := Net(hidden=160), r"safetensors: 'blocks.0.1.weight' has shape \(144, 48\).* \(160, 48\)"):
        load_(wider, plain[1])
    with refused(model, "safetensors: 'extra' has no place in the model.*strict=False"):
        load_(model, write(tmp_path, state | {"extra": torch.ones(1)}))
    file = write(tmp_path, {key.replace("steps", "extra"): value for key, value in state.items()})
    for target, strict in ((model, True), (meta(), False)):
        with refused(target, r"safetensors lacks 1 of the model's tensors \(steps\).*\(extra\)"):
            load_(target, file, strict=strict)
    notes = load_(model, file, strict=False).notes
    assert torch.equal(model(), plain[0]()) and "(steps)" in notes[0] and "(extra)" in notes[1]
    with refused(model, "lacks 12 of the model's tensors"):  # nothing at all would be loaded
        load_(model, write(tmp_path, {"extra": torch.ones(1)}), strict=False)


class Table(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("table", torch.arange(4), persistent=False)


class Resetting(Table):
    def reset_parameters(self):
        super().reset_parameters()
        self.register_buffer("table", torch.arange(4), persistent=False)


def test_buffers_that_no_file_holds_are_rebuilt_or_refused(tmp_path):
    save(model := Table(), tmp_path)
    with refused(blank := meta(Table), "'table' is on the meta device.*init_empty_weights"):
        load_(blank, tmp_path)
    (blank := meta(nn.Linear, 4, 4)).mask = torch.ones(2, device="meta")
    with refused(blank, "'mask' is on the meta device"):
        load_(blank, tmp_path)
    load_(blank := meta(Resetting), tmp_path)
    assert blank.table.tolist() == [0, 1, 2, 3] and bits(blank) == bits(model)


def test_wrappers_on_either_side_leave_no_mark(plain, tmp_path):
    model, other = plain[0], Net().bfloat16()
    other.blocks[0] = torch.compile(other.blocks[0])
    file = write(tmp_path, {f"module._orig_mod.{key}": value for key, value in model.state_dict().items()})
    assert load_(torch.compile(other), file, recipe="float8").converted == LAYERS
    save(nn.DataParallel(other).cpu(), tmp_path / "out")
    load_(blank := meta(), tmp_path / "out", convert=None)
    assert bits(blank) == bits(frozen(model=model))


def three_layers():
    return nn.ModuleDict({name: nn.Linear(256, rows) for name, rows in {"q": 128, "k": 48, "v": 48}.items()})


@pytest.mark.parametrize("scale_shape", [(), (224, 1), (2, 2)])
def test_a_function_splits_and_joins_rows_with_their_scales(scale_shape, tmp_path):
    data, scale, bias = torch.randn(224, 256).to(E4M3), torch.rand(scale_shape) + 0.1, torch.randn(1, 224)
    whole = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:224] if scale_shape == (2, 2) else scale
    file = write(tmp_path, {"qkv.weight": data, "qkv.weight_scale": scale, "bias": bias})

    def convert(state):
        q, rest = torch.split(state["qkv.weight"], [128, 96])
        k, v = rest.chunk(2, dim=0)
        weights = q.contiguous(), k, torch.cat([v[24:], v[:24, :]])
        biases = (1 + state["bias"].squeeze(0) * 2).split([128, 48, 48])
        return {
            f"{n}.{kind}": t
            for kind, ts in {"weight": weights, "bias": biases}.items()
            for n, t in zip("qkv", ts, strict=True)
        }

    model = three_layers()
    assert load_(model, file, convert=convert).converted == ["q", "k", "v"]
    want = convert({"qkv.weight": data.float() * whole, "bias": bias})
    for name, layer in model.items():
        assert torch.equal(values(layer), want[f"{name}.weight"]) and torch.equal(layer.bias, want[f"{name}.bias"])
    with refused(model, "'qkv.weight' is quantized, and its scales cannot follow 't'"):
        load_(model, file, convert=lambda state: {"q.weight": state["qkv.weight"].t()})


def test_parts_that_are_quantized_differently_are_joined_as_plain_values(tmp_path):
    data, other = torch.randn(16, 32).to(E4M3), torch.randn(16, 32)
    file = write(tmp_path, {"a.weight": data, "a.weight_scale": torch.tensor(0.3), "b.weight": other})
    model = nn.Linear(32, 32, bias=False)
    report = load_(model, file, convert=lambda state: {"weight": torch.cat([state["a.weight"], state["b.weight"]], 0)})
    assert torch.equal(model.weight, torch.cat([data.float() * 0.3, other])) and "different ways" in report.skipped[""]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "rowwise"}, "for training"),
        ({"convert": "flux"}, "convert='flux'"),
        ({"convert": lambda state: None}, "must take a state dict"),
        ({"device": "meta"}, "holds no weights"),
        ({"dtype": E4M3}, "not one to compute in"),
    ],
)
def test_bad_options(options, message, plain):
    with refused(model := Net(), message, (TypeError, ValueError)):
        load_(model, plain[1], **options)
