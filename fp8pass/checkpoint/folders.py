"""Writing a folder so that it appears whole or not at all, and so that a failure loses nothing."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from fp8pass.checkpoint.files import STEMS, stem

_CONFIGS = ("config.json", "hf_quant_config.json")  # they describe the weights, so they go with them


def _check(folder: Path, overwrite: bool) -> None:
    if folder.suffix == ".safetensors":
        raise ValueError(f"{folder} names a file, but save writes a folder; leave the suffix out")
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, but save writes a folder; choose another path")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise ValueError(f"{folder} is a mount point or in use as the working directory; save to a folder inside it")
    if folder.exists() and (files := list(folder.iterdir())):
        stems = {stem(file) for file in files}
        if STEMS[0] not in stems and not (stems & {*STEMS} and (folder / "config.json").is_file()):
            raise FileExistsError(
                f"{folder} is neither empty nor a checkpoint, so it is never replaced; choose another"
            )
        if not overwrite:
            raise FileExistsError(f"{folder} holds a checkpoint already; pass overwrite=True to replace it")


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


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, which then takes the path's place. Files there that are not weights or rewritten stay."""
    folder = Path(path).expanduser().resolve()
    _check(folder, overwrite)
    new, old = (folder.with_name(f".{folder.name}.{state}-{uuid.uuid4().hex[:8]}") for state in ("new", "old"))
    new.mkdir(parents=True)
    try:
        yield new
        for file in new.glob("*.safetensors"):
            file.chmod(new.stat().st_mode & 0o666)  # the library may ignore the umask, and hide them from a server
        for file in [*new.rglob("*"), new]:
            _flush(file)
        _check(folder, overwrite)
        if folder.exists():
            shutil.copymode(folder, new)
            folder.rename(old)
        new.rename(folder)
    except BaseException:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(new, ignore_errors=True)
        raise
    _flush(folder.parent)
    if old.exists():
        for file in list(old.iterdir()):
            if stem(file) not in STEMS and file.name not in _CONFIGS and not (folder / file.name).exists():
                file.rename(folder / file.name)
        shutil.rmtree(old)
