"""Which linears may be computed together: neighbours that read one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from fp8pass._torch import tensors
from fp8pass._torch.distributed import GatheredWeight, is_dtensor, is_managed_by_fsdp, local_part
from fp8pass._torch.tensors import fake_value
from fp8pass.layers.selection import Choice
from fp8pass.layers.structure import Layer, Owner
from fp8pass.passes.pre_grad.match import Site
from fp8pass.recipes import Recipe


class Candidate(NamedTuple):
    site: Site
    owner: Owner
    layer: Layer
    choice: Choice
    obstacle: str | None = None  # why the place where it stands rules it out

    @property
    def recipe(self) -> Recipe | None:
        return self.site.fixed_recipe or self.choice.recipe

    @property
    def gathered(self) -> bool:
        """Its weight arrives in FP8, so there is no higher precision to keep."""
        return isinstance(local_part(fake_value(self.site.weight)), GatheredWeight)

    @property
    def sharded(self) -> bool:
        """Its weight is split among ranks or among experts."""
        weight, holder = fake_value(self.site.weight), self.owner.holder
        return self.gathered or is_dtensor(weight) or is_managed_by_fsdp(holder) or self.site.offsets is not None


SharedInput = list[Candidate]


def _may_move_up(site: Site, leader: Site) -> bool:
    """Whether a site can be computed where an earlier one stands."""
    if site.x is not leader.x or site.transposed != leader.transposed or site.offsets or leader.offsets:
        return False
    operands = [fake_value(node) for node in site.operands]
    if any(node > leader.node and not _is_view_of_input(node) for node in site.operands):
        return False
    node = leader.node.next
    while node is not site.node:
        if node.op.startswith("call") and fake_value(node) is None:  # a side effect, such as entering autocast
            return False
        if any(tensors.may_overwrite(fake_value(read), value) for read in node.all_input_nodes for value in operands):
            return False
        node = node.next
    return True


def _is_view_of_input(node: fx.Node) -> bool:
    """A stored weight or its transpose, which the rewrite can move up."""
    if node.op in ("placeholder", "get_attr"):
        return True
    sources = node.all_input_nodes
    return (
        len(sources) == 1
        and _is_view_of_input(sources[0])
        and tensors.is_view_of(fake_value(node), fake_value(sources[0]))
    )


def _kind(candidate: Candidate) -> tuple[Any, ...]:
    site = candidate.site
    weight: Tensor = fake_value(site.weight)
    mode = (fake_value(site.node).dtype, site.training, weight.dtype, weight.requires_grad)
    layout = (getattr(weight, "placements", None), candidate.gathered)
    return (candidate.recipe, candidate.choice.pinned, site.fixed_recipe, *mode, *layout)


def group_by_input(candidates: Sequence[Candidate], share: bool) -> list[SharedInput]:
    """Only neighbours share: a group's backward waits for all its gradients, which must not span blocks."""
    groups: list[SharedInput] = []
    for candidate in candidates:
        leader = groups[-1][0] if groups and share else None
        if leader and _kind(leader) == _kind(candidate) and _may_move_up(candidate.site, leader.site):
            groups[-1].append(candidate)
        else:
            groups.append([candidate])
    return groups
