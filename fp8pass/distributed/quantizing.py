"""Quantize the shards that FSDP2 gathers together, with one prepared launch for each row tiling.

Nothing is kept from one gather to the next. A kept copy would take memory and could outlive a write to its weight,
while the launch costs the host about a hundredth of a block's time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch import replay
from fp8pass.kernels.codegen.batch import Batch
from fp8pass.kernels.launch import Runtime
from fp8pass.kernels.quantize_rows import quantize_rows
from fp8pass.ops.library import QUANTIZE_ROWS


def _launch(matrices: Sequence[Tensor], dtypes: Sequence[torch.dtype], runtime: Runtime) -> list[Tensor]:
    batch: Any = Batch(runtime)  # a Runtime without descriptors, which these kernels do not use
    results = [part for x, dtype in zip(matrices, dtypes, strict=True) for part in quantize_rows([x], dtype, batch)]
    batch.flush()
    return results


_RECORDINGS: dict[tuple[object, ...], replay.Recording] = {}


def quantize_each(matrices: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[tuple[Tensor, Tensor]]:
    """Return the data and row scales of each matrix. They are all on one device."""
    addresses = [x.data_ptr() for x in matrices]
    if not replay.runs_eagerly(matrices[0]) or any(address % replay.ALIGNMENT for address in addresses):
        return [tuple(QUANTIZE_ROWS([x], dtype)) for x, dtype in zip(matrices, dtypes, strict=True)]
    key = (matrices[0].get_device(), *dtypes, *((x.shape, x.stride(), x.dtype) for x in matrices))
    if key not in _RECORDINGS:
        _RECORDINGS[key] = replay.Recording(functools.partial(_launch, matrices, dtypes), matrices)
    results = _RECORDINGS[key](addresses)
    return list(zip(results[::2], results[1::2], strict=True))
