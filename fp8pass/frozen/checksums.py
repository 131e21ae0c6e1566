"""The CRC-32 of each tensor in a safetensors file, kept in that file's metadata.

The format has no check of its own. A download that was allocated in full and then cut short ends in zeros, and would
load as a model that gives noise.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

KEY = "fp8pass_crc32"
_CHUNK_BYTES = 1 << 22
_THREADS = 8  # zlib and reading both release the GIL

File = str | os.PathLike[str]


def _of_tensor(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def describe(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the metadata for a file that holds all or some of these tensors."""
    with ThreadPoolExecutor(_THREADS) as pool:
        checksums = dict(zip(tensors, pool.map(_of_tensor, tensors.values()), strict=True))
    return {KEY: json.dumps(checksums, separators=(",", ":"))}


def read_metadata(file: File) -> dict[str, str]:
    with safe_open(file, "pt") as handle:
        return handle.metadata() or {}


def _of_range(file: File, start: int, stop: int) -> int:
    """Return the checksum of some of a file's bytes. They are not mapped, since that would count as our memory."""
    checksum = 0
    with open(file, "rb") as stream:
        stream.seek(start)
        for position in range(start, stop, _CHUNK_BYTES):
            checksum = zlib.crc32(stream.read(min(_CHUNK_BYTES, stop - position)), checksum)
    return checksum


def _expected(file: File, text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"{file}: the metadata {KEY!r} is damaged; fetch or save the checkpoint again") from None


def verify(files: Iterable[File]) -> None:
    """Raise a ValueError if a tensor differs from its checksum. A tensor that has none passes."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for file in files:
            expected = _expected(file, read_metadata(file).get(KEY, "{}"))
            with open(file, "rb") as stream:
                start = 8 + int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(start - 8))
            found = {
                key: pool.submit(_of_range, file, *(start + offset for offset in entry["data_offsets"]))
                for key, entry in header.items()
                if key in expected and key != "__metadata__"
            }
            if damaged := [key for key, checksum in found.items() if checksum.result() != expected[key]]:
                raise ValueError(
                    f"{file} is damaged: {damaged[0]!r} differs from its checksum ({len(damaged)} tensors in all). "
                    f"Fetch or save it again, or remove the metadata {KEY!r} if the file was edited on purpose"
                )
