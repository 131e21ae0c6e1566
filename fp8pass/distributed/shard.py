"""A shard of a weight that FSDP2 gathers in FP8. A rank holds whole rows, so it finds their scales by itself."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8pass._torch.distributed import GatheredWeight, TaggedTensor, is_dtensor, local_part
from fp8pass.distributed.quantizing import quantize_each
from fp8pass.formats import ALIGNMENT
from fp8pass.kernels.launch import ceil_div


class UnshardedWeight(NamedTuple):
    """The weight before FSDP2 shards it, and the dtype in which it travels."""

    name: str
    outputs: int
    inputs: int
    dtype: torch.dtype


Whole = UnshardedWeight  # stored pickles use this name; see frozen/upgrades.py


class _Hook(NamedTuple):
    """A bound method whose signature is ready. FSDP2 inspects it at each gather, which costs more than the call."""

    shard: ShardForFp8Gather

    def __call__(self, mesh: Any) -> tuple[tuple[Tensor, ...], Tensor | None]:
        return self.shard.before_gather(mesh)


_Hook.__signature__ = inspect.signature(lambda mesh: None)  # type: ignore[attr-defined]


class _Group:
    """The shards of one FSDP2 module on one mesh. FSDP2 asks for each in turn, and the first call serves them all."""

    def __init__(self, shards: Sequence[ShardForFp8Gather], mesh: Any) -> None:
        self._shards = [weakref.ref(shard) for shard in shards]
        self._ranks, self._rank = mesh.size(), mesh.get_local_rank()
        self._unclaimed: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self, wanted: ShardForFp8Gather) -> tuple[Tensor, Tensor]:
        if id(wanted) not in self._unclaimed:
            shards = [shard for reference in self._shards if (shard := reference()) is not None]
            rows = [shard.padded_rows(self._ranks, self._rank) for shard in shards]
            results = quantize_each(rows, [shard.label.dtype for shard in shards])
            self._unclaimed = dict(zip(map(id, shards), results, strict=True))
        return self._unclaimed.pop(id(wanted))


# The models that have been marked, in which a shard looks for its group.
MODELS: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# The groups by the ids of their shards. An attribute would be copied and pickled with the shard.
_GROUPS: dict[int, _Group] = {}
_OFFLOADED: set[UnshardedWeight] = set()  # FSDP2 asks a new copy of these each time, which is in no model


def _collect_shards(module: nn.Module, found: dict[Any, list[ShardForFp8Gather]], owner: Any = None) -> None:
    from torch.distributed.fsdp import FSDPModule

    owner = module if isinstance(module, FSDPModule) else owner
    weight: Any
    for weight in module.parameters(recurse=False):
        if isinstance(shard := local_part(weight), ShardForFp8Gather) and is_dtensor(weight):
            found.setdefault((owner, weight.device_mesh), []).append(shard)
    for child in module.children():
        _collect_shards(child, found, owner)


def _group_of(wanted: ShardForFp8Gather, mesh: Any) -> _Group:
    if id(wanted) not in _GROUPS and wanted.label not in _OFFLOADED:
        found: dict[Any, list[ShardForFp8Gather]] = {}
        for model in MODELS:
            _collect_shards(model, found)
        shards = next((shards for shards in found.values() if any(shard is wanted for shard in shards)), [])
        group = _Group(shards, mesh)
        for shard in shards:
            _GROUPS[id(shard)] = group
            weakref.finalize(shard, _GROUPS.pop, id(shard), None)
        if not shards:
            _OFFLOADED.add(wanted.label)
    return _GROUPS.get(id(wanted)) or _Group([wanted], mesh)


class ShardForFp8Gather(TaggedTensor):
    """A shard that FSDP2 gathers in FP8. The optimizer and checkpoints see its values in their own precision."""

    label: UnshardedWeight

    def padded_rows(self, ranks: int, rank: int) -> Tensor:
        """Return this rank's rows, with zeros up to the height that every rank sends and to an aligned width."""
        (name, outputs, inputs, _), rows = self.label, self.plain
        height = ceil_div(outputs, ranks)
        mine = max(0, min(height, outputs - height * rank))
        if rows.shape == (height, inputs) and mine == height and not inputs % ALIGNMENT:
            return rows
        if rows.numel() != mine * inputs or (mine and rows.shape[1] != inputs):
            raise RuntimeError(
                f"the FP8 all-gather expects {mine} whole rows of the {outputs} x {inputs} weight of {name} on this "
                f"rank, and found {tuple(rows.shape)}. Call enable_fp8_all_gather_ after parallelize_module, and "
                "have shard_placement_fn keep this weight on Shard(0)"
            )
        return F.pad(rows.view(mine, inputs), (0, -inputs % ALIGNMENT, 0, height - mine))

    def before_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """FSDP2 packs data and scales into the buffer of its one collective, and takes them out contiguous.

        The hook's longer signature would tell the shapes, but with uneven shards it refuses a tensor of scales.
        """
        data, scale = _group_of(self, mesh).take(self)
        # With one rank, torch 2.11 copies only the first tensor.
        return ((data.view(torch.uint8), scale), None) if mesh.size() > 1 else ((data.view(torch.uint8),), scale)

    @property
    def fsdp_pre_all_gather(self) -> _Hook:
        return _Hook(self)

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
