"""Our own format: round trips, damaged files, and the version-1 file that must load for ever."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fp8pass import E4M3, E5M2, INT4, INT8, Cast, Fp8Warning, Matmul, get_recipe, quantize_
from fp8pass.checkpoint import load_, save
from fp8pass.recipes import FROZEN
from tests.checkpoint.cases import LAYERS, Net, bits, frozen, meta, refused, values

CUSTOM = {
    "e5m2": get_recipe("float8_static", input_format=E5M2, calibration_calls=3),
    "groups": get_recipe("int8_wo", group_size=32),
    "threshold": get_recipe("llm_int8", outlier_threshold=1.5),
    "mixed": {r"\.1$": "int4_wo", "blocks.0": "float8"},
}


@pytest.mark.parametrize("recipe", [*FROZEN, *CUSTOM])
def test_save_then_load_is_bit_exact(recipe, device, tmp_path):
    model = frozen(CUSTOM.get(recipe, recipe), Net().to(device, torch.bfloat16))
    save(model, tmp_path, max_shard_bytes=12_000)
    for other in (meta(), Net().bfloat16(), frozen("int4_wo")):
        report = load_(other, tmp_path, device=device)
        assert bits(other) == bits(model) and torch.equal(other(), model())
        assert other.head.weight is other.embed.weight and other.embed.weight.requires_grad
        assert {d.name: d.recipe for d in report.decisions} == {
            name: getattr(model.get_submodule(name), "recipe", None) for name in [*LAYERS, "head"]
        }


def test_the_file_has_real_dtypes_under_plain_keys(tmp_path):
    model = frozen("float8_static")
    save(torch.compile(model), tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["fp8pass.safetensors"]
    tensors = load_file(tmp_path / "fp8pass.safetensors")
    assert {key: value.dtype for key, value in tensors.items() if key.startswith("blocks.0.1.")} == {
        "blocks.0.1.weight": torch.float8_e4m3fn,
        "blocks.0.1.weight_scale": torch.float32,
        "blocks.0.1.input_scale": torch.float32,
        "blocks.0.1.bias": torch.bfloat16,
    }
    assert "embed.weight" in tensors and "head.weight" not in tensors
    want = tensors["blocks.0.1.weight"].float() * tensors["blocks.0.1.weight_scale"]
    assert torch.equal(values(model.blocks[0][1]), want)


def test_shards_keep_to_their_limit_and_one_stands_for_all(tmp_path):
    model = frozen()
    save(model, tmp_path, max_shard_bytes=16_000)
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) == 3 and all(sum(t.nbytes for t in load_file(s).values()) <= 16_000 for s in shards)
    for path in (shards[1], tmp_path / "fp8pass.safetensors.index.json"):
        load_(other := meta(), str(path))
        assert bits(other) == bits(model)


def test_the_model_does_not_depend_on_the_file_afterwards(tmp_path):
    model = frozen()
    save(model, tmp_path)
    load_(other := meta(), tmp_path)
    with open(file := tmp_path / "fp8pass.safetensors", "r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert bits(other) == bits(model)


def test_a_bare_layer_and_a_shared_one(tmp_path):
    def twice():
        return nn.Sequential(*[nn.Linear(32, 32)] * 2)

    for name, build in {"bare": lambda: nn.Linear(32, 16), "twice": twice}.items():
        save(model := frozen(model=build()), tmp_path / name)
        assert len(load_file(tmp_path / name / "fp8pass.safetensors")) == 3
        report = load_(other := meta(build), tmp_path / name)
        assert len(report.converted) == 1 and bits(other) == bits(model)


def rewrite(file, change):
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    header = json.loads(safe_open(file, "pt").metadata()["fp8pass"])
    change(tensors, header)
    save_file(tensors, file, {"fp8pass": json.dumps(header)})


LAST = "blocks.1.2.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, h: h.update(version=2), "'version'.* is 2.*upgrade fp8pass"),
        (lambda t, h: h.update(shards=2), "saved as shard 1 of 2"),
        (lambda t, h: h["recipes"][0].update(input=None), "'crc32' is wrong"),
        (lambda t, h: h.pop("weights"), "'weights' is missing"),
        (lambda t, h: h["recipes"][0]["weight"].update(format="e2m1"), "'e2m1' is missing or unknown"),
        (lambda t, h: t.pop(LAST + "_scale"), f"'{LAST}_scale' is missing"),
        (lambda t, h: t.update({LAST + "_scale": torch.ones(3)}), rf"'{LAST}_scale' .* \(3,\), not .* \(48, 1\)"),
        (lambda t, h: t.update({LAST + "_offset": torch.ones(3)}), f"'{LAST}_offset' is an unknown or unused scale"),
    ],
)
def test_a_damaged_file_is_refused_before_the_model_changes(change, message, tmp_path):
    save(frozen(), tmp_path)
    rewrite(tmp_path / "fp8pass.safetensors", change)
    with refused(model := Net(), "fp8pass.safetensors.*" + message):
        load_(model, tmp_path)


def test_a_file_that_lost_its_metadata_is_not_taken_for_another_library_s(tmp_path):
    save(frozen("float8_weight_only"), tmp_path)
    file = tmp_path / "fp8pass.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items()}, file)
    with refused(model := Net(), "does not agree with its metadata"):
        load_(model, tmp_path)


def test_saving_is_refused_while_calibrating_or_without_values(tmp_path):
    quantize_(model := Net(), "float8_static")
    model()
    with pytest.raises(ValueError, match=r"4 layers are still calibrating \(blocks.0.1.*calibrate"):
        save(model, tmp_path / "out")
    with pytest.raises(ValueError, match="'steps' is on the meta device"):
        save(meta(), tmp_path / "out")
    model = frozen("float8_static")
    model.blocks[0][1].register_buffer("input_scale", torch.ones(()))
    with pytest.raises(ValueError, match=r"has a tensor 'blocks.0.1.input_scale'"):
        save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_state_that_is_no_tensor_is_not_lost_silently(tmp_path):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return {"calls": 3}

    with pytest.warns(Fp8Warning, match="only parameters and buffers are saved"):
        save(Counting(2, 2), tmp_path)


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.nf, self.weight, self.bias = 3, nn.Parameter(torch.randn(40, 3)), None


# What each name meant when version1/ was saved. A built-in recipe may change, but what a file means may not.
ROW, TENSOR = Cast(E4M3), Cast(E4M3, (None, None))
UNIT, INT8_ROW, INT4_ROW = Cast(E4M3, (None, None), "unit"), Cast(INT8), Cast(INT4, levels="tight")
VERSION_1 = {
    "float8": Matmul(ROW, ROW, fast_accumulation=True),
    "float8_tensorwise": Matmul(TENSOR, TENSOR, fast_accumulation=True),
    "float8_static": Matmul(Cast(E4M3, (None, None), "static", exact_scale=True), TENSOR, fast_accumulation=True),
    "float8_weight_only": Matmul(None, ROW),
    "float8_cast": Matmul(UNIT, UNIT, fast_accumulation=True),
    "float8_blockwise": Matmul(Cast(E4M3, (1, 128)), Cast(E4M3, (128, 128))),
    "int8_w8a8_dq": Matmul(INT8_ROW, INT8_ROW),
    "int8_w8a16_wo": Matmul(None, INT8_ROW),
    "int4_w4a16_wo": Matmul(None, Cast(INT4, (1, 32), levels="asymmetric")),
    "int4_w4a8_dq": Matmul(Cast(INT8, levels="asymmetric"), Cast(INT4, (1, 32), levels="tight")),
    "int4_w4a4_dq": Matmul(INT4_ROW, INT4_ROW),
    "llm_int8": Matmul(INT8_ROW, INT8_ROW, outlier_threshold=6.0),
    "llm_int8_static": Matmul(INT8_ROW, INT8_ROW, outlier_threshold=6.0, fixed_outliers=True),
}


class Everything(nn.Module):
    """What version1/ was saved from: a layer for each recipe, a Conv1D, a stack of experts and a tie."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(40, 2) for name in VERSION_1})
        self.conv, self.experts = Conv1D(), nn.Module()
        self.experts.num_experts, self.experts.down_proj = 2, nn.Parameter(torch.randn(2, 3, 16))
        self.embed, self.head = nn.Embedding(4, 2), nn.Linear(2, 4, bias=False)
        self.head.weight = self.embed.weight


def test_version_1_still_loads():
    """Never regenerate version1/. Its expected.safetensors holds what the saved model's weights and ranges were."""
    folder = Path(__file__).parent / "version1"
    report = load_(model := meta(Everything), folder)
    assert {d.name: d.recipe and d.recipe.forward for d in report.decisions} == {
        **{f"layers.{name}": step for name, step in VERSION_1.items()},
        **{"conv": VERSION_1["float8"], "experts.down_proj": VERSION_1["int4_w4a16_wo"], "head": None},
    }
    expected = load_file(folder / "expected.safetensors")
    assert len(expected) == 32 and not report.notes
    for key, want in expected.items():
        name, _, attribute = key.rpartition(".")
        module = model.get_submodule(name)
        got = module.frozen_weight().tensors[attribute] if attribute.startswith("input") else getattr(module, attribute)
        assert got.dtype == want.dtype and torch.equal(got.clone(), want), key
