"""Frozen weights under FSDP2, which then holds and gathers their stored bytes.

FSDP2 has no hook for making a shard. It chunks the weight, copies one chunk into `new_zeros`, and narrows that. For
anyone else those ops must give plain values, so they keep the stored form only when FSDP2 calls them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.distributed import local_part
from fp8pass._torch.read_only import FSDP2_PARAMETERS, ReadOnlyError, aten, is_called_under
from fp8pass.formats import PER_TENSOR, Cast
from fp8pass.frozen.tensor import FrozenTensor, describe_layout, parse_layout, rule
from fp8pass.frozen.weights import Shape
from fp8pass.kernels.launch import ceil_div

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class FrozenShard(FrozenTensor):
    """Some rows of a frozen weight. Each row has its own copy of any scale that it shares with others.

    Every rank holds the same `columns`, and those of the first rank are the ones that count.
    """

    rules: ClassVar[dict[Any, Callable[..., Any]]] = dict(FrozenTensor.rules)
    unsharded: tuple[Cast, Shape]

    @classmethod
    def of_rows(cls, rows: FrozenTensor, unsharded: tuple[Cast, Shape]) -> FrozenShard:
        shard = cls.wrap(rows.named_parts, rows.cast, rows.laid_out, rows.dtype)
        shard.unsharded = unsharded
        return shard

    def map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Any:
        shard = super().map(function, dtype)
        shard.unsharded = self.unsharded
        return shard

    def widened_to(self, cast: Cast) -> FrozenTensor:
        (whole, shape), rows = self.unsharded, super().widened_to(cast)
        return self.of_rows(rows, (replace(whole, columns=rows.cast.columns), shape))

    def resized(self, length: int, function: Callable[[Tensor, int], Tensor]) -> FrozenShard:
        """Return a shard of another length, from a function of each part and the number of rows that it needs."""
        shape = Shape((length, *self.shape[1:]), self.laid_out.transposed)
        parts = {name: function(part, shape.matrix[0]) for name, part in self.row_parts.items()}
        rows = FrozenTensor.wrap(self.named_parts | parts, self.cast, shape, self.dtype)
        return self.of_rows(rows, self.unsharded)

    def quantize_(self, values: Tensor, columns: Tensor | None = None) -> None:
        if self.unsharded[0].block[0] != 1:
            raise ReadOnlyError(
                "the scales of this weight, which is frozen by fp8pass, span several ranks, so one rank cannot "
                "quantize new values; load the weights before fully_shard"
            )
        if values.numel():
            super().quantize_(values, self.columns if columns is None else columns)

    @property
    def _is_free(self) -> bool:
        return False

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        rows = FrozenTensor.wrap(self.named_parts, self.cast, self.laid_out, self.dtype)
        return rebuild_shard, (rows, describe_layout(*self.unsharded))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names, context = super().__tensor_flatten__()
        return names, (context, self.unsharded)

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> FrozenTensor:
        return cls.of_rows(FrozenTensor.__tensor_unflatten__(parts, context[0], shape, strides), context[1])

    def fsdp_pre_all_gather(self, mesh: DeviceMesh) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Return the parts, padded to the first rank's length. With one rank, torch 2.11 copies only the first."""
        sizes = self.unsharded[1].sizes
        height = ceil_div(sizes[0], mesh.size()) * self.unsharded[1].matrix[0] // sizes[0]
        parts = [
            F.pad(part, (0, 0, 0, height - len(part))) if name != "columns" and len(part) < height else part
            for name, part in self.named_parts.items()
        ]
        sent = len(parts) if mesh.size() > 1 else 1
        return tuple(parts[:sent]), parts[sent:]

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, ...], kept: list[Tensor], dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        """Return the weight as a view of FSDP2's buffers, which it frees after the forward and later fills again."""
        cast, shape = self.unsharded
        (height, width), parts = shape.matrix, dict(zip(self.named_parts, (*gathered, *kept), strict=True))
        for name, part in parts.items():
            if name in ("codes", "columns"):
                parts[name] = part[: height if name == "codes" else width]
            else:
                by_block = part[: height : cast.block[0] or height]
                parts[name] = by_block[0, 0] if cast.block == PER_TENSOR else by_block.contiguous()
        weight = FrozenTensor.wrap(parts, cast, shape, dtype)
        if out is None:
            return weight, ()
        for old, new in zip(local_part(out).parts, weight.parts, strict=True):
            if old.data_ptr() != new.data_ptr():
                old.data.copy_(new)  # through .data, or autograd would take it for a change
        return None


def rebuild_shard(rows: FrozenTensor, unsharded: str) -> FrozenShard:
    """Pickles, and so sharded checkpoints, name this function."""
    return FrozenShard.of_rows(rows, parse_layout(unsharded))


torch.serialization.add_safe_globals([rebuild_shard])


@rule(aten.split.Tensor)
def _chunks(weight: FrozenTensor, length: int, dim: int = 0) -> Any:
    if not is_called_under(FSDP2_PARAMETERS):
        return NotImplemented
    if dim != 0 or (weight.laid_out.transposed and weight.dim() == 2):
        raise ValueError(
            f"a weight of shape {tuple(weight.shape)} that is frozen by fp8pass can only be sharded by its outputs, "
            f"which are not its axis {dim}; pass it to fully_shard in ignored_params, or leave it out with exclude="
        )
    ranges = [(start, min(start + length, len(weight))) for start in range(0, len(weight), length)]
    return [FrozenShard.of_rows(weight.narrowed(*bounds), (weight.cast, weight.laid_out)) for bounds in ranges]


@rule(aten.new_zeros.default)
@rule(aten.new_zeros.default, aten.new_empty.default, of=FrozenShard)
def _blank_shard(like: FrozenTensor, size: list[int], **options: Any) -> Any:
    if size[1:] != list(like.shape[1:]) or not is_called_under(FSDP2_PARAMETERS):
        return NotImplemented
    shard = like if isinstance(like, FrozenShard) else _chunks(like, size[0])[0]
    return shard.resized(size[0], lambda part, rows: part.new_zeros(rows, part.shape[1])).map(Tensor.clone)


@rule(aten.slice.Tensor, of=FrozenShard)
def _first_rows(
    shard: FrozenShard, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    if dim != 0 or start or step != 1:
        return NotImplemented
    return shard.resized(len(range(len(shard))[:end]), lambda part, rows: part[:rows])
