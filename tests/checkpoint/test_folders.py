"""Finding a checkpoint's files, and replacing a folder without losing anything."""

import json
import os
from pathlib import Path

import pytest
import torch

from fp8pass.checkpoint import load_, save, saving
from tests.checkpoint.cases import Net, bits, frozen, meta, refused, write


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_overwriting_is_opt_in_and_replaces_only_the_checkpoint(tmp_path):
    folder = tmp_path / "a" / "b"
    save(frozen(), folder, max_shard_bytes=9000)
    (folder / "notes.txt").write_text("mine")
    (folder / "config.json").write_text('{"quantization_config": {}}')
    write(folder / "adapter", {"a": torch.ones(1)})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(frozen(), folder)
    (tmp_path / "link").symlink_to(folder)
    save(model := frozen("int8"), tmp_path / "link", overwrite=True)
    assert set(contents(tmp_path / "a")) == {"b/fp8pass.safetensors", "b/notes.txt", "b/adapter/model.safetensors"}
    assert (folder / "fp8pass.safetensors").stat().st_mode == (folder / "notes.txt").stat().st_mode
    load_(other := meta(), tmp_path / "link")
    assert bits(other) == bits(model)


@pytest.mark.parametrize("beside", [False, True])
def test_a_config_of_the_users_own_and_another_models_weights_stay(beside, tmp_path):
    save(frozen(), tmp_path)
    (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    if beside:
        write(tmp_path, {"a": torch.ones(1)})
    mine = {name: data for name, data in contents(tmp_path).items() if "fp8pass" not in name}
    save(frozen("int8"), tmp_path, overwrite=True)
    assert len(mine) == 1 + beside and mine.items() <= (before := contents(tmp_path)).items()
    with pytest.raises(FileExistsError, match="is not part of the earlier checkpoint"):
        save(frozen(), tmp_path, overwrite=True, format="compressed-tensors")
    assert contents(tmp_path) == before


def test_what_is_not_a_checkpoint_is_never_replaced(tmp_path):
    file = write(tmp_path / "models", {"a": torch.ones(1)}, name="flux.safetensors")
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    cases = {
        file.parent: "neither empty nor a checkpoint",
        file: "writes a folder",
        tmp_path / "file": "is a file",
    }
    for path, message in cases.items():
        with pytest.raises((FileExistsError, ValueError), match=message):
            save(Net(), path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("error", [OSError("no space left"), KeyboardInterrupt()])
@pytest.mark.parametrize(("owner", "function"), [(saving, "save_file"), (Path, "rename")])
def test_a_failure_leaves_the_earlier_checkpoint_and_no_litter(owner, function, error, tmp_path, monkeypatch):
    save(frozen(), tmp_path / "out")
    before, real, calls = contents(tmp_path), getattr(owner, function), []

    def second_fails(*args):
        calls.append(args)
        if len(calls) == 2:
            raise error
        return real(*args)

    monkeypatch.setattr(owner, function, second_fails)
    with pytest.raises(type(error)):
        save(frozen("int8"), tmp_path / "out", overwrite=True, max_shard_bytes=9000)
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["out"]


def test_truncated_and_missing_shards(tmp_path):
    save(frozen(), tmp_path, max_shard_bytes=16_000)
    last, index, model = tmp_path / "fp8pass-00003-of-00003.safetensors", next(tmp_path.glob("*.json")), Net()
    whole = last.read_bytes()
    for size, message in {
        len(whole) - 5: "is truncated in 'blocks.1.2.weight'",
        20: "is truncated",
        0: "is trunc",
    }.items():
        last.write_bytes(whole[:size])
        with refused(model, f"{last.name} {message}"):
            load_(model, tmp_path)
    write(tmp_path, {"other": torch.ones(1)}, name=last.name)
    with refused(model, f"{last.name} lacks 'blocks.1.2.weight'"):
        load_(model, tmp_path)
    last.unlink()
    with refused(model, f"{last.name}, which holds 'blocks.1.2.weight', is missing", FileNotFoundError):
        load_(model, tmp_path)
    index.write_text(json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}}))
    with refused(model, "must lie beside their index"):
        load_(model, tmp_path)
    index.unlink()
    with refused(model, f"{last.name} is missing", FileNotFoundError):
        load_(model, tmp_path)


def test_paths_that_are_not_one_checkpoint(tmp_path):
    model = Net()
    with refused(model, "org/name does not exist.*snapshot_download", FileNotFoundError):
        load_(model, tmp_path / "org/name")
    file = write(tmp_path / "transformer", model.state_dict(), name="a.safetensors")
    with refused(model, "pass one of its folders: transformer", FileNotFoundError):
        load_(model, tmp_path)
    load_(other := meta(), file.parent)
    assert bits(other) == bits(model)
    file.with_name("b.safetensors").write_text("version https://git-lfs.example/spec/v1")
    with refused(model, "several checkpoints; pass one of a.safetensors, b.safetensors"):
        load_(model, file.parent)
    with refused(model, "Git LFS pointer"):
        load_(model, file.with_name("b.safetensors"))


def test_pickles_are_refused_whatever_their_name(tmp_path):
    torch.save((model := Net()).state_dict(), file := tmp_path / "pytorch_model.bin")
    for path in (file, tmp_path):
        with refused(model, "pytorch_model.bin is pickled"):
            load_(model, path)
    with refused(model, "model.safetensors is pickled"):
        load_(model, file.rename(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"format": "gguf"}, "format='gguf'"), ({"max_shard_bytes": "5GB"}, "'5GB'"), ({"tokenizer": "gpt2"}, "a str")],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        save(Net(), tmp_path, **options)
