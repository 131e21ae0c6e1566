"""A shard of a weight that FSDP2 gathers in FP8. A rank holds whole rows, so it finds their scales by itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.distributed import GatheredWeight, TaggedTensor, local_part
from fp8pass.kernels.launch import ceil_div
from fp8pass.kernels.transpose_cast import ALIGNMENT
from fp8pass.ops.library import QUANTIZE_ROWS


class Whole(NamedTuple):
    """The weight before FSDP2 shards it, and the dtype in which it travels."""

    name: str
    outputs: int
    inputs: int
    dtype: torch.dtype


class ShardForFp8Gather(TaggedTensor):
    """The optimizer and checkpoints see its values in their own precision."""

    label: Whole

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """FSDP2 packs data and scales into the buffer of its one collective, and takes them out contiguous.

        The hook's longer signature would tell the shapes, but with uneven shards it refuses a tensor of scales.
        """
        name, outputs, inputs, dtype = self.label
        height = ceil_div(outputs, mesh.size())
        mine = max(0, min(height, outputs - height * mesh.get_local_rank()))
        if self.numel() != mine * inputs or (mine and self.shape[1] != inputs):
            raise RuntimeError(
                f"the FP8 all-gather expects {mine} whole rows of the {outputs} x {inputs} weight of {name} on this "
                f"rank, and found {tuple(self.shape)}. Call enable_fp8_all_gather_ after parallelize_module, and "
                "have shard_placement_fn keep this weight on Shard(0)"
            )
        rows = self.plain.view(mine, inputs)
        if mine < height or inputs % ALIGNMENT:
            rows = F.pad(rows, (0, -inputs % ALIGNMENT, 0, height - mine))
        data, scale = QUANTIZE_ROWS([rows], dtype)
        # With one rank, torch 2.11 copies only the first tensor.
        return ((data.view(torch.uint8), scale), None) if mesh.size() > 1 else ((data.view(torch.uint8),), scale)

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, ...], scale: Tensor | None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """The weight is a view of FSDP2's own buffers, which it frees after the forward and fills again."""
        _, outputs, inputs, stored = self.label
        if out is not None:
            if scale is not None:
                local_part(out).scale.data.copy_(scale)  # through .data, or autograd would take it for a change
            return None
        data, scale = gathered if scale is None else (gathered[0], scale)
        return GatheredWeight(data[:outputs].view(stored), scale[:outputs], (outputs, inputs), dtype), ()
