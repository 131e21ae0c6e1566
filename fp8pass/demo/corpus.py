"""Real text that needs no download: the Python sources on this machine, as bytes."""

import os
import random
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fp8pass.demo.llama import Shape

SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "encodings", "__pycache__"}
BYTES_PER_FILE = 64 << 10  # so that a few generated tables cannot dominate


@dataclass(frozen=True)
class Corpus:
    """The text to train on and the text to evaluate on. No file is in both."""

    training: bytes
    held_out: bytes


def standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def _files(root: Path, suffixes: tuple[str, ...], skipped: Collection[str]) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in skipped]
        yield from (Path(folder, name) for name in names if name.endswith(suffixes))


def read_corpus(
    roots: Iterable[Path],
    training_bytes: int,
    held_out_bytes: int,
    suffixes: tuple[str, ...] = (".py",),
    skipped: Collection[str] = SKIPPED_FOLDERS,
) -> Corpus:
    """Reads distinct files in a fixed random order until both parts are full, or the files run out."""
    roots = list(roots)
    paths = sorted({path for root in roots for path in _files(root, suffixes, skipped)})
    random.Random(0).shuffle(paths)
    training, held_out, seen = bytearray(), bytearray(), set()
    for path in paths:
        try:
            with path.open("rb") as file:
                text = file.read(BYTES_PER_FILE)
        except OSError:
            continue
        if text not in seen:
            seen.add(text)
            # Both parts fill at the same rate, so a machine with little text still gets some of each.
            behind = len(held_out) * training_bytes < len(training) * held_out_bytes
            (held_out if behind else training).extend(text)
        if len(training) >= training_bytes and len(held_out) >= held_out_bytes:
            break
    if not held_out:
        raise FileNotFoundError(f"found too little Python source to train on in {', '.join(map(str, roots))}")
    return Corpus(bytes(training), bytes(held_out))


def bytes_needed(shape: Shape, count: int) -> int:
    """How much text makes `count` batches without repeating any."""
    return count * shape.batch * (shape.sequence + 1)


def make_batches(text: bytes | Tensor, shape: Shape, count: int, seed: int) -> Tensor:
    """Cuts the text into batches, shaped (count, batch, sequence + 1). No window repeats until all have come."""
    tokens = text if isinstance(text, Tensor) else torch.frombuffer(bytearray(text), dtype=torch.uint8)
    windows = tokens.unfold(0, shape.sequence + 1, shape.sequence + 1)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
    return windows[order[torch.arange(count * shape.batch) % len(windows)]].unflatten(0, (count, shape.batch))
