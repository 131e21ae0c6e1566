"""Quantize the shards that FSDP2 gathers together, with one prepared launch for each row tiling.

Nothing is kept from one gather to the next. A kept copy would take memory and could outlive a write to its weight,
while the launch costs the host about a hundredth of a block's time.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8pass._torch import replay
from fp8pass.kernels.codegen.batch import Batch
from fp8pass.kernels.launch import Runtime
from fp8pass.kernels.quantize_rows import quantize_rows
from fp8pass.ops.quantize import QUANTIZE_EACH


def _record(matrices: Sequence[Tensor], *dtypes: torch.dtype) -> replay.Recording:
    def launch(runtime: Runtime) -> list[Tensor]:
        batch = Batch(runtime)
        results = [part for x, dtype in zip(matrices, dtypes, strict=True) for part in quantize_rows([x], dtype, batch)]
        batch.flush()
        return results

    return replay.Recording(launch, matrices)


def quantize_each(matrices: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[tuple[Tensor, Tensor]]:
    """Return the data and row scales of each matrix. They are all on one device."""
    results = replay.run(_record, matrices, *dtypes) if replay.runs_eagerly(matrices[0]) else None
    results = results or QUANTIZE_EACH(matrices, dtypes)
    return list(zip(results[::2], results[1::2], strict=True))
