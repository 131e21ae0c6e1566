"""The safetensors files behind a path, and their headers. No tensor is read until it is asked for."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

STEMS = ("fp8pass", "model", "diffusion_pytorch_model")  # ours, transformers' and diffusers'
_NAME = re.compile(r"(.*?)(?:-(\d+)-of-(\d+))?((?:\.\w+)?)\.(?:safetensors|sft)(\.index(?:\.\w+)?\.json)?")
_PICKLED = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_REFUSAL = "is pickled, and unpickling can run any code. If you trust it, convert it to safetensors first"
_MAPPED_BYTES = 1 << 28
# docs/reference/checkpoint-format.md states these limits.
# The largest indexes have tens of megabytes and a few hundred shards.
MAX_JSON_BYTES, MAX_JSON_DEPTH, MAX_SHARDS = 250_000_000, 64, 99_999
_LFS = "is a Git LFS pointer; run 'git lfs pull' to fetch the file"
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class _Reader:
    """Reads tensors, and unmaps the files now and then, since mapped pages count as the process's memory."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._bytes = 0
        self._versions: dict[Path, tuple[int, int]] = {}

    def open(self, file: Path) -> Any:
        """Open a file, and raise if it has changed since it was last opened, which would mix two checkpoints."""
        handle, status = safe_open(file, "pt"), file.stat()
        version = status.st_size, status.st_mtime_ns
        if self._versions.setdefault(file, version) != version:
            raise OSError(f"{file} was replaced while it was being read; load it again")
        return handle

    def read(self, file: Path, key: str) -> Tensor:
        if self._bytes > _MAPPED_BYTES:
            self._open, self._bytes = {}, 0
        if file not in self._open:
            self._open[file] = self.open(file)
        with torch.device("cpu"):
            tensor = self._open[file].get_tensor(key)
        self._bytes += tensor.nbytes
        return tensor


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    reader: _Reader = field(repr=False)

    def __str__(self) -> str:
        return f"{self.file}: {self.key!r}"

    def read(self) -> Tensor:
        """Return the tensor. It may be a view of the file, so copy whatever is to be kept."""
        return self.reader.read(self.file, self.key)


def _check_size(size: int, where: object) -> None:
    if size > MAX_JSON_BYTES:
        raise ValueError(f"{where} has {size:,} bytes, and JSON is read up to {MAX_JSON_BYTES:,}; fetch it again")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)


def is_lfs_pointer(file: Path) -> bool:
    with open(file, "rb") as stream:
        return stream.read(23) == b"version https://git-lfs"


def parse_json(text: str | bytes, where: object) -> dict[str, Any]:
    """Return the JSON object in a text. If it is invalid or too deep, raise a ValueError that names `where`."""
    try:
        value = json.loads(text)
        if isinstance(value, dict | list) and _too_deep(value):
            raise RecursionError
    except RecursionError:
        raise ValueError(
            f"{where} is nested more than {MAX_JSON_DEPTH} deep, which is the limit; fetch or save the checkpoint again"
        ) from None
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON ({error}); fetch or save the checkpoint again") from None
    if not isinstance(value, dict):
        raise ValueError(f"{where} holds {value!r:.40}, not a JSON object; fetch or save the checkpoint again")
    return value


def read_json(source: Path | FileTensor) -> dict[str, Any]:
    """Return the JSON object in a file, or in a tensor of bytes."""
    if isinstance(source, FileTensor):
        _check_size(math.prod(source.shape) * source.dtype.itemsize, source)
        return parse_json(source.read().flatten().view(torch.uint8).numpy().tobytes(), source)
    _check_size(source.stat().st_size, source)
    if is_lfs_pointer(source):
        raise ValueError(f"{source} {_LFS}")
    return parse_json(source.read_bytes(), source)


def stem(file: Path) -> str | None:
    """Return the part of the name that a checkpoint's shards and index share, or None for any other file."""
    match = _NAME.fullmatch(file.name)
    return match and match[1] + match[4] + (match[5] or "").removeprefix(".index").removesuffix(".json")


def _choose(folder: Path) -> Path:
    """Return one file of the folder's checkpoint, which is its index if it has one."""
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    found = {name: file for file in sorted(files, key=lambda file: file.suffix == ".json") if (name := stem(file))}
    indexes = [file for file in found.values() if file.suffix == ".json"]
    for choices in ([found[name] for name in STEMS if name in found][:1], indexes, list(found.values())):
        if len(choices) == 1:
            return choices[0]
    if found:
        raise ValueError(f"{folder} holds several checkpoints; pass one of {', '.join(f.name for f in found.values())}")
    if pickled := [file for file in files if file.suffix in _PICKLED]:
        raise ValueError(f"{pickled[0]} {_REFUSAL}")
    inner = sorted({file.parent.name for file in folder.glob("*/*.safetensors")})
    advice = f"pass one of its folders: {', '.join(inner)}" if inner else "pass the folder that does"
    raise FileNotFoundError(f"{folder} holds no .safetensors file; {advice}")


def _shards(file: Path) -> dict[Path, list[str]]:
    """Return each shard of a checkpoint, with the keys that its index lists for that shard."""
    shards: dict[Path, list[str]] = {}
    if file.suffix == ".json":
        names = read_json(file).get("weight_map")
        if not names or not isinstance(names, dict):
            raise ValueError(f"{file} has no 'weight_map'; pass a folder, a .safetensors file or its index")
        for key, name in names.items():
            if not isinstance(name, str) or Path(name).name != name or not name.isprintable() or len(name) > 255:
                raise ValueError(f"{file}: {key!r} is said to be in {name!r:.300}; shards must lie beside their index")
            shards.setdefault(file.parent / name, []).append(key)
    elif (match := _NAME.fullmatch(file.name)) and match[2]:
        if not 1 <= int(match[2]) <= int(match[3]) <= MAX_SHARDS:
            raise ValueError(
                f"{file} claims to be shard {int(match[2]):,} of {int(match[3]):,}, but shards count from 1 to at "
                f"most {MAX_SHARDS:,}; give the file its original name"
            )
        before, after = file.name[: match.start(2)], file.name[match.end(2) :]
        for number in range(1, int(match[3]) + 1):
            shards[file.with_name(f"{before}{number:0{len(match[2])}}{after}")] = []
    return dict(sorted(shards.items())) or {file: []}


def _diagnose(file: Path, error: Exception) -> str:
    """Return why safetensors cannot open a file. It does not say which tensor is cut off, or what the file is."""
    with open(file, "rb") as stream:
        start, size = stream.read(8), file.stat().st_size
        if file.suffix in _PICKLED or start.startswith((b"PK\x03\x04", b"\x80\x02\x8a", b"\x80\x04\x95")):
            return f"{file} {_REFUSAL}"
        if is_lfs_pointer(file):
            return f"{file} {_LFS}"
        length = int.from_bytes(start, "little")
        try:
            header = json.loads(stream.read(min(length, 100_000_000)))
            ends = sorted((spec["data_offsets"][1], key) for key, spec in header.items() if key != "__metadata__")
            key = next(key for end, key in ends if 8 + length + end > size)
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError):
            return f"{file} is truncated, damaged or not a safetensors file ({error}); fetch or save it again"
    return f"{file} is truncated in {key!r}: it has {size} of {8 + length + ends[-1][0]} bytes; fetch or save it again"


class Checkpoint:
    """The headers of a file or folder, checked. One shard stands for its whole set."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not self.path.exists():
            raise FileNotFoundError(
                f"{self.path} does not exist; pass a local file or folder, such as the one that "
                "huggingface_hub.snapshot_download returns"
            )
        self._first = _choose(self.path) if self.path.is_dir() else self.path
        self.tensors: dict[str, FileTensor] = {}
        self.metadata: dict[Path, dict[str, str]] = {}
        reader = _Reader()
        for file, promised in _shards(self._first).items():
            if not file.is_file():
                holding = f", which holds {promised[0]!r}," if promised else ""
                raise FileNotFoundError(f"the shard {file}{holding} is missing; fetch or save the checkpoint again")
            self._add(file, reader)
            if absent := [key for key in promised if key not in self.tensors]:
                raise ValueError(f"{file} lacks {absent[0]!r}, which {self._first.name} lists; fetch both again")

    def _add(self, file: Path, reader: _Reader) -> None:
        try:
            handle = reader.open(file)
        except SafetensorError as error:
            raise ValueError(_diagnose(file, error)) from None
        self.metadata[file] = handle.metadata() or {}
        for key in handle.keys():  # noqa: SIM118
            header = handle.get_slice(key)
            if key in self.tensors:
                raise ValueError(f"{self.tensors[key]} is also in {file.name}; keep each checkpoint in its own folder")
            if header.get_dtype() not in _DTYPES:
                raise ValueError(f"{file}: {key!r} is {header.get_dtype()}, which is not read; load the 16-bit weights")
            self.tensors[key] = FileTensor(file, key, tuple(header.get_shape()), _DTYPES[header.get_dtype()], reader)

    def config(self, name: str) -> tuple[Path, dict[str, Any]]:
        """Return a JSON file's path and object, or {}. A lone weights file with its own name has no such files."""
        file = self._first.parent / name
        related = self.path.is_dir() or len(self.metadata) > 1 or self._first.name.startswith(STEMS)
        return file, read_json(file) if related and file.is_file() else {}
