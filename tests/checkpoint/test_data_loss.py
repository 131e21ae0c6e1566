"""Nothing is lost: not to a state-dict hook, and not to a save that fails or is killed."""

import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fp8pass.checkpoint import folders, load_, save
from fp8pass.checkpoint.files import Checkpoint
from tests.checkpoint.cases import Net, bits, frozen, meta, refused, write
from tests.checkpoint.test_folders import contents

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and flock")


def copying(module, state, prefix, metadata):
    state.update({key: value.detach().clone() for key, value in state.items()})


def renaming(module, state, prefix, metadata):
    for key in list(state):
        state["ema." + key] = state.pop(key).detach().clone()


def dropping(module, state, prefix, metadata):
    del state["blocks.0.1.bias"]


def hooked(hook):
    (model := Net()).register_state_dict_post_hook(hook)
    return model


@pytest.mark.parametrize("hook", [copying, renaming, dropping])
def test_a_state_dict_hook_hides_no_tensor_from_save_or_load(hook, tmp_path):
    save(original := Net(), tmp_path)
    before = contents(tmp_path)
    load_(model := hooked(hook), tmp_path)
    assert torch.equal(model(), original()) and model.steps == original.steps
    save(model, tmp_path, overwrite=True)
    assert contents(tmp_path).keys() == before.keys()
    load_(other := meta(), tmp_path)
    assert bits(other) == bits(original)


def test_a_file_may_lack_only_what_the_model_itself_leaves_out(tmp_path):
    file = write(tmp_path, (source := hooked(dropping)).state_dict())
    report = load_(model := hooked(dropping), file)
    assert "(blocks.0.1.bias)" in report.notes[0] and bits(model) == bits(source)
    for hook in (copying, renaming):
        with refused(model := hooked(hook), r"lacks 1 of the model's tensors \(blocks.0.1.bias\)"):
            load_(model, file)


def test_an_empty_model_replaces_nothing(tmp_path):
    save(Net(), tmp_path)
    with pytest.raises(ValueError, match="ReLU has no parameter or buffer"):
        save(nn.ReLU(), tmp_path, overwrite=True)
    assert len(load_file(tmp_path / "fp8pass.safetensors")) == 12


class Tokenizer:
    def __init__(self, text):
        self.text = text

    def save_pretrained(self, folder):
        (folder / "templates").mkdir()
        for name in ("config.json", "templates/chat.jinja"):
            (folder / name).write_text(f'{{"transformers_version": "{self.text}"}}')


def in_a_child(function):
    """Run it in a forked process, and return that one's status."""
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_out_of_room(size=100):
    """Make any write past this size of a file fail, as on a full disk. It is for a child process."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def killed_at(step, function):
    """Run it in a child that gets SIGKILL before its nth change to a folder. Return whether it came that far."""
    steps = itertools.count()

    def counted(real):
        def call(*args, **kwargs):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        return call

    def run():
        os.rename, os.unlink, os.rmdir, os.mkdir = map(counted, (os.rename, os.unlink, os.rmdir, os.mkdir))
        Path.rename = lambda path, target: os.rename(path, target) or Path(target)  # 3.10 binds os.rename early
        function()

    status = in_a_child(run)
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


@posix_only
def test_a_save_that_is_killed_at_any_step_loses_nothing(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))

    def store(name, folder):
        save(models[name], folder, overwrite=True, max_shard_bytes=64, tokenizer=Tokenizer(name), progress=False)

    models, mine = {"old": build(), "new": build()}, {"optimizer.pt": b"mine", "templates/mine.txt": b"mine too"}
    for name in models:
        store(name, tmp_path / name)
        for file, data in mine.items():
            (tmp_path / name / file).write_bytes(data)
    outcomes = []
    for step in itertools.count():
        folder = Path(shutil.copytree(tmp_path / "old", tmp_path / f"killed at {step}"))
        if not killed_at(step, lambda folder=folder: store("new", folder)):
            break
        found = visible(folder)
        assert mine.items() <= found.items()
        # Another library finds one model's files, and weights only beside their own config.
        assert not any(".safetensors" in name for name in found) or "config.json" in found
        assert any(all(matches(folder, tmp_path / name, file) for file in found) for name in models)

        again = Path(shutil.copytree(folder, tmp_path / f"saved after {step}"))
        load_(model := meta(build), folder)
        [outcome] = (name for name in models if bits(model) == bits(models[name]))
        assert contents(tmp_path / outcome).keys() == visible(folder).keys()
        assert all(matches(folder, tmp_path / outcome, file) for file in visible(folder))
        outcomes.append(outcome)
        store("new", again)
        assert sorted(os.listdir(again)) == sorted(os.listdir(tmp_path / "new"))
    assert outcomes == sorted(outcomes, reverse=True) and min(map(outcomes.count, models)) > 10


def matches(one, other, file):
    """safetensors writes its metadata in no fixed order, so shards are compared by their tensors."""
    if not file.endswith(".safetensors"):
        return (one / file).read_bytes() == (other / file).read_bytes()
    return all(map(torch.equal, load_file(one / file).values(), load_file(other / file).values()))


@posix_only
def test_a_first_save_that_is_killed_leaves_no_folder_and_its_draft_is_deleted_later(tmp_path):
    def stop(folder):
        os.kill(os.getpid(), signal.SIGKILL)

    (tokenizer := Tokenizer("")).save_pretrained = stop
    assert killed_at(-1, lambda: save(nn.Linear(2, 2), tmp_path / "out", tokenizer=tokenizer))
    assert not (tmp_path / "out").exists() and len(os.listdir(tmp_path)) == 1
    save(nn.Linear(2, 2), tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]


@posix_only
def test_saves_that_overlap_do_not_mix(tmp_path):
    save(Net(), tmp_path)
    first, second = frozen("int8"), frozen("float8")
    (tokenizer := Tokenizer("")).save_pretrained = lambda folder: (other.start(), other.join())
    other = threading.Thread(target=lambda: save(second, tmp_path, overwrite=True, max_shard_bytes=9000))
    save(first, tmp_path, overwrite=True, tokenizer=tokenizer)
    load_(model := meta(), tmp_path)
    assert bits(model) == bits(first) and os.listdir(tmp_path) == ["fp8pass.safetensors"]


def test_a_checkpoint_that_is_replaced_while_it_is_read_raises(tmp_path):
    save(Net(), tmp_path)
    os.utime(tmp_path / "fp8pass.safetensors", (0, 0))

    def overwrite(state):  # it runs after the headers are read, and before the tensors are
        save(Net(), tmp_path, overwrite=True)
        return state

    with refused(model := Net(), "was replaced while it was being read", OSError):
        load_(model, tmp_path, convert=overwrite)


def test_a_folder_that_cannot_be_written_is_left_as_it_was(tmp_path, monkeypatch):
    save(Net(), tmp_path)
    (tmp_path / "optimizer.pt").write_text("mine")
    before = contents(tmp_path)

    def denied(*args, **kwargs):  # root ignores a folder's mode
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="cannot be written"):
        patch.setattr(Path, "mkdir", denied)
        save(Net(), tmp_path, overwrite=True)
    (tmp_path / "templates" / "chat.jinja").mkdir(parents=True)
    with pytest.raises(FileExistsError, match=r"chat\.jinja is to be written"):
        save(Net(), tmp_path, overwrite=True, tokenizer=Tokenizer(""))
    assert contents(tmp_path) == before


def test_the_working_directory_can_be_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for recipe in ("int8", "float8"):
        save(frozen(recipe), ".", overwrite=True)
    folders.recover(".")
    assert Checkpoint(".").tensors["blocks.0.1.weight"].dtype == torch.float8_e4m3fn
