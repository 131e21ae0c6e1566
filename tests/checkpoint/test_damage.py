"""Damaged headers, indexes and configs give the right model, or a clear error and the model as it was."""

import json
import shutil
import struct
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fp8pass import get_recipe
from fp8pass.checkpoint import files, load_, save
from tests.checkpoint.cases import E4M3, Net, bits, frozen, meta, refused, write
from tests.checkpoint.test_foreign import comfy


def small():
    return nn.ModuleDict({"a": nn.Linear(64, 32), "b": nn.Linear(32, 32)})


def scaled(block, name="weight_scale", dtype=E4M3):
    tensors = small().state_dict()
    for layer, columns in {"a": 64, "b": 32}.items():
        tensors[f"{layer}.weight"] = (torch.randn(32, columns) * 20).to(dtype)
        tensors[f"{layer}.{name}"] = torch.rand(32 // block[0], columns // (block[1] or columns))
    return tensors


def torchao(folder):
    tensors = {
        k.replace(".weight_", "._weight_").replace(".weight", "._weight_qdata"): v for k, v in scaled((1, 0)).items()
    }
    described = {
        f"{layer}.weight": {
            "_type": "Float8Tensor",
            "_data": {"block_size": [1, columns], "act_quant_kwargs": {"_data": {}}},
            "_tensor_data_names": ["qdata", "scale"],
        }
        for layer, columns in {"a": 64, "b": 32}.items()
    }
    write(folder, tensors, {"quant_method": "torchao"}, {key: json.dumps(value) for key, value in described.items()})


def exported(recipe):
    def store(folder):
        model = frozen(recipe, small(), lambda model: model.b(model.a(torch.randn(4, 64))), filter="")
        save(model, folder, format="compressed-tensors", max_shard_bytes=2000)

    return store


LAYERS = {"_quantization_metadata": '{"format_version": "1.0", "layers": {"a": {"format": "int8_tensorwise"}}}'}
WRITERS = {
    "ours": lambda f: save(frozen({"a": "int4_wo", "b": "llm_int8"}, small(), filter=""), f, max_shard_bytes=1800),
    "static": exported("float8_static"),
    "packed": exported(get_recipe("int4").weight_only()),
    "blocks": lambda f: write(
        f, scaled((16, 32), "weight_scale_inv"), {"quant_method": "fp8", "weight_block_size": [16, 32]}
    ),
    "modelopt": lambda f: write(
        f,
        scaled((1, 0)),
        {"quant_algo": "MIXED", "quantized_layers": {"a": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}},
    ),
    "comfy": lambda f: write(
        f, scaled((1, 0), dtype=torch.int8) | {"b.comfy_quant": comfy(format="int8_tensorwise")}, metadata=LAYERS
    ),
    "torchao": torchao,
}
GONE = object()
VALUES = [GONE, None, True, False, -1, 0, 1, 4, 33, 1.5, 10**30, "", "x", "re:(", "../x", [], [1], [0, 0], {}, {"x": 1}]


def state(model):
    """Only the weights, since a foreign config that loses its `input_activations` is a valid weight-only one."""
    return [(layer.weight.clone().tolist(), layer.bias.tolist()) for layer in model.values()]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    torch.manual_seed(0)
    result = {}
    for name, store in WRITERS.items():
        store(folder := tmp_path_factory.mktemp("whole"))
        model = small()
        assert load_(model, folder).converted == ["a", "b"]
        result[name] = folder, state(model), [layer.recipe for layer in model.values()]
    return result


def damage_value(data, value):
    """Replace or delete something at any depth, also within the JSON that a string holds."""
    if isinstance(value, str) and value.startswith("{") and data.draw(st.integers(0, 9)):
        inner = damage_value(data, json.loads(value))
        return inner if inner is GONE else json.dumps(inner)
    if not (isinstance(value, dict | list) and value and data.draw(st.integers(0, 15))):
        return data.draw(st.sampled_from(VALUES))
    keys = list(value) if isinstance(value, dict) else list(range(len(value)))
    key = data.draw(st.sampled_from(keys + ["__metadata__"] * len(keys) * ("__metadata__" in keys)))
    value[key] = damage_value(data, value[key])
    if value[key] is GONE:
        del value[key]
    return value


def damage_text(data, text):
    how = data.draw(st.sampled_from(["value"] * 6 + ["byte", "byte", "cut"]))
    if how == "value":
        return b"" if (value := damage_value(data, json.loads(text))) is GONE else json.dumps(value).encode()
    index = data.draw(st.integers(0, len(text) - 1))
    return text[:index] + (bytes([text[index] ^ 1 << data.draw(st.integers(0, 7))]) + text[index + 1 :]) * (
        how == "byte"
    )


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=50)
@given(data=st.data())
def test_damage_gives_the_right_model_or_a_clear_error(name, originals, data):
    whole, want, recipes = originals[name]
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folder = Path(shutil.copytree(whole, Path(temporary, "damaged")))
        file = data.draw(st.sampled_from(sorted(path.name for path in whole.iterdir())).map(folder.joinpath))
        content = file.read_bytes()
        if file.suffix == ".json":
            file.write_bytes(damage_text(data, content))
        else:
            end = 8 + struct.unpack("<Q", content[:8])[0]
            header = damage_text(data, content[8:end])
            file.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
        before = bits(model := small())
        try:
            load_(model, folder, progress=False)
        except (ValueError, FileNotFoundError) as error:
            assert temporary in str(error) and len(str(error)) < 1000, "it names the file, briefly"
            assert bits(model) == before
        else:
            assert state(model) == want
            assert name != "ours" or [layer.recipe for layer in model.values()] == recipes


def test_the_order_of_an_index_does_not_matter(tmp_path):
    def build():
        return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(12)))

    save(model := build(), tmp_path, max_shard_bytes=256)
    index = tmp_path / "fp8pass.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), sort_keys=True))
    load_(other := meta(build), tmp_path)
    assert bits(other) == bits(model)


@pytest.mark.parametrize("depth", [65, 200_000])
@pytest.mark.parametrize("place", ["model.safetensors.index.json", "config.json", "header", "tensor"])
def test_json_that_is_nested_too_deep_is_refused(place, depth, tmp_path):
    text, model = '{"a":' * depth + "1" + "}" * depth, Net()
    marker = {"a.comfy_quant": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    write(tmp_path, marker if place == "tensor" else {}, metadata={"fp8pass": text} if place == "header" else None)
    if place.endswith(".json"):
        (tmp_path / place).write_text(text)
    with refused(model, "is nested more than 64 deep"):
        load_(model, tmp_path)


def test_the_limits_on_shards_and_on_the_size_of_json(tmp_path):
    file = write(tmp_path, (model := Net()).state_dict(), name="model-00001-of-999999999.safetensors")
    with refused(model, "claims to be shard 1 of 999,999,999.*at most 99,999"):
        load_(model, tmp_path)
    file.rename(tmp_path / "model.safetensors")
    with open(tmp_path / "config.json", "wb") as stream:
        stream.truncate(files.MAX_JSON_BYTES + 1)  # a hole, which takes no space
    with refused(model, "has 250,000,001 bytes, and JSON is read up to 250,000,000"):
        load_(model, tmp_path)
