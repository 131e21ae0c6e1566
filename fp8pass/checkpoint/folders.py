"""Writing a checkpoint into a folder so that no failure, and no killed process, loses anything.

Files are first written to a hidden draft. If the folder does not exist, the draft becomes it in one rename. Otherwise
the folder stays where it is, the user's other files never move, and the checkpoint's files are swapped:

1. The draft is renamed to `.fp8pass-swap`. Its files are in `new/`.
2. The files to be replaced move to `old/`.
3. `new/` is renamed to `ready/`. This is the commit.
4. The files in `ready/` move into the folder, and `.fp8pass-swap` is deleted.

`_finish_swap` undoes a swap that stopped before step 3, and completes one that stopped after it. Weights leave first
and arrive last, so that no other reader ever finds a mixture, or weights beside the config of others.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from fp8pass.checkpoint.files import STEMS, read_json, stem

# A config.json with any of these describes the weights beside it, and goes with them. Any other is the user's own.
_MODEL_FIELDS = {"transformers_version", "_diffusers_version", "architectures", "quantization_config"}
_SWAP, _DRAFT = ".fp8pass-swap", ".fp8pass-draft-"


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Lock a folder against other processes, and yield whether that worked. A process's locks end when it dies."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:  # it is taken, or the file system has no locks
            held = False
        yield held
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if path.is_file():  # some network file systems cannot do this for a folder
                raise
        finally:
            os.close(descriptor)


def _files(folder: Path) -> list[Path]:
    return [file.relative_to(folder) for file in folder.rglob("*") if file.is_symlink() or not file.is_dir()]


def _move(names: list[Path], source: Path, target: Path, weights_first: bool = False) -> None:
    for name in sorted(names, key=lambda name: (bool(stem(name)), name.suffix == ".json"), reverse=weights_first):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(target / name)
    if names:
        _flush(target)


def _finish_swap(folder: Path) -> None:
    """Leave the folder with one whole checkpoint. This may itself be stopped at any point, and run again."""
    swap = folder / _SWAP
    if swap.exists():
        kept = swap / ("old" if (swap / "new").exists() else "ready")
        _move(_files(kept), kept, folder)
        shutil.rmtree(swap)


def _describes_weights(config: Path) -> bool:
    try:
        return not _MODEL_FIELDS.isdisjoint(read_json(config))
    except (OSError, ValueError):
        return False


def _earlier_checkpoint(folder: Path, arriving: list[Path]) -> set[Path]:
    """Return the files of the checkpoint that `load_` would read in a folder. Raise if any other is in the way."""
    files = [file for file in folder.iterdir() if not file.is_dir()]
    earlier, *others = [name for name in STEMS if name in map(stem, files)] or [STEMS[0]]
    leaving = {file for file in files if stem(file) == earlier}
    if not others:
        leaving |= {file for file in files if file.name == "hf_quant_config.json"}
        leaving |= {file for file in files if file.name == "config.json" and _describes_weights(file)}
    for file in sorted(set(files) - leaving):
        if (stem(file) in others and stem(file) in map(stem, arriving)) or (
            file.name == "config.json" and Path(file.name) in arriving
        ):
            raise FileExistsError(f"{file} would be replaced, but is not part of the earlier checkpoint; move it")
    return {Path(file.name) for file in leaving}


def _swap(draft: Path, folder: Path) -> None:
    swap, arriving = folder / _SWAP, _files(draft / "new")
    leaving = _earlier_checkpoint(folder, arriving)
    for name in arriving:
        parents = [folder / parent for parent in name.parents]
        if (folder / name).is_dir() or any(os.path.lexists(parent) and not parent.is_dir() for parent in parents):
            raise FileExistsError(f"{folder / name} is to be written, and something else is in its way; move that")
        leaving |= {name} if os.path.lexists(folder / name) else set()
    try:
        draft.rename(swap)
        _move(list(leaving), folder, swap / "old", weights_first=True)
        (swap / "new").rename(swap / "ready")
        _flush(swap)
    finally:
        _finish_swap(folder)


def recover(path: str | os.PathLike[str]) -> None:
    """Finish or undo an overwrite that was killed, given its folder or a file in it. One that is running is awaited."""
    path = Path(path).expanduser()
    folder = path if path.is_dir() else path.parent
    if (folder / _SWAP).exists():
        try:
            with _locked(folder):
                _finish_swap(folder)
        except OSError as error:
            raise OSError(
                f"a save to {folder} was interrupted, and its files cannot be moved out of {_SWAP} ({error}); "
                "make the folder writable, or copy it with its hidden files, and try again"
            ) from error


def _delete_abandoned_drafts(folder: Path) -> None:
    beside = folder.parent.glob(f".{glob.escape(folder.name)}{_DRAFT}*")
    for draft in [*beside, *folder.glob(f"{_DRAFT}*")]:
        with contextlib.suppress(OSError), _locked(draft, wait=False) as abandoned:
            if abandoned:
                # A lock may not reach another host. The rename makes a writer there fail, and not commit a part.
                shutil.rmtree(draft.rename(draft.with_name(draft.name + "x")))


def check_target(folder: Path, overwrite: bool, option: str = "overwrite=True") -> None:
    """Raise unless a checkpoint may be written to the folder. `option` is the caller's spelling of `overwrite`."""
    if folder.suffix == ".safetensors":
        raise ValueError(f"{folder} names a file, but save writes a folder; leave the suffix out")
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file that exists already; choose a folder")
    if folder.exists() and (files := [file for file in folder.iterdir() if not file.name.startswith(_DRAFT)]):
        stems = {stem(file) for file in files}
        if STEMS[0] not in stems and not (stems & {*STEMS} and (folder / "config.json").is_file()):
            raise FileExistsError(
                f"{folder} is neither empty nor a checkpoint, so it is never replaced; choose another"
            )
        if not overwrite:
            raise FileExistsError(f"{folder} holds a checkpoint already; pass {option} to replace it")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace the checkpoint at `path`. Other files there stay."""
    folder = Path(path).expanduser().resolve()
    with _locked(folder) if folder.is_dir() else contextlib.nullcontext():
        _finish_swap(folder)
        check_target(folder, overwrite)
    _delete_abandoned_drafts(folder)
    name = _DRAFT + uuid.uuid4().hex[:8]
    draft = folder / name if folder.exists() else folder.with_name(f".{folder.name}{name}")
    new = draft / "new"
    try:
        new.mkdir(parents=True)
    except PermissionError as error:
        raise PermissionError(f"{folder} cannot be written ({error.strerror}); choose another folder") from None
    try:
        with _locked(draft):
            yield new
            for file in new.glob("*.safetensors"):
                file.chmod(new.stat().st_mode & 0o666)  # the library may ignore the umask, and hide them from a server
            for file in [*new.rglob("*"), new]:
                _flush(file)
            if not folder.exists():
                new.rename(folder)
                _flush(folder.parent)
                return
            with _locked(folder):
                _finish_swap(folder)
                check_target(folder, overwrite)
                _swap(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
