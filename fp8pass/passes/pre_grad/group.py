"""Which linears may be computed together: neighbours that read one tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from fp8pass._torch import tensors
from fp8pass._torch.distributed import GatheredWeight, is_dtensor, is_managed_by_fsdp, local_part
from fp8pass._torch.tensors import fake_value
from fp8pass.layers.selection import Choice
from fp8pass.layers.structure import Layer, Owner
from fp8pass.passes.pre_grad.match import Site
from fp8pass.passes.pre_grad.writes import Writes, state_change_between, why_overwritten
from fp8pass.recipes import Recipe
from fp8pass.report import log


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
        """Whether FSDP2 gathers its weight in FP8, so that there is no higher precision to keep."""
        return isinstance(local_part(fake_value(self.site.weight)), GatheredWeight)

    @property
    def sharded(self) -> bool:
        """Whether its weight is split among ranks."""
        return self.gathered or is_dtensor(fake_value(self.site.weight)) or is_managed_by_fsdp(self.owner.holder)


SharedInput = list[Candidate]


def _why_not_move_up(site: Site, leader: Site, writes: Writes) -> str | None:
    """Return why a site cannot be computed where an earlier one on the same input stands, or None if it can."""
    if site.transposed != leader.transposed or site.stacked or leader.stacked:
        return "their weights are laid out differently"
    if late := [node for node in site.operands if node > leader.node and not _is_view_of_input(node)]:
        return f"its operand {late[0]} is computed in between"
    if (found := writes.to(site.operands, after=leader.node)) and found[0].node < site.node:
        return f"{found[0].node} may write to one of its operands in between"
    if change := state_change_between(leader.node, site.node):
        return f"{change} has a side effect in between, such as entering autocast"
    return None


def _is_view_of_input(node: fx.Node) -> bool:
    """Return whether a node is a stored weight or a view of one, which the rewrite can move up."""
    if node.op in ("placeholder", "get_attr"):
        return True
    sources = node.all_input_nodes
    return (
        len(sources) == 1
        and _is_view_of_input(sources[0])
        and tensors.is_view_of(fake_value(node), fake_value(sources[0]))
    )


def _traits(candidate: Candidate) -> dict[str, Any]:
    """Return what the members of a group must have in common."""
    site = candidate.site
    weight: Tensor = fake_value(site.weight)
    return {
        "recipes": (candidate.recipe, site.fixed_recipe),
        "stored formats": site.stored and site.stored.storage,
        "plans": candidate.choice.pinned,
        "dtypes": (fake_value(site.node).dtype, weight.dtype),
        "needs for gradients": (site.training, weight.requires_grad),
        "shardings": (getattr(weight, "placements", None), candidate.gathered),
    }


def _why_not_join(candidate: Candidate, group: SharedInput, writes: Writes) -> str | None:
    ours, theirs = _traits(candidate), _traits(group[0])
    if different := [trait for trait in ours if ours[trait] != theirs[trait]]:
        return f"their {different[0]} differ"
    return _why_not_move_up(candidate.site, group[0].site, writes)


def group_by_input(candidates: Sequence[Candidate], share: bool) -> list[SharedInput]:
    """Split the candidates, which are in the graph's order, into the groups that each become one op.

    Only neighbours share: a group's backward waits for all its gradients, which must not span blocks. The two stacks
    of an expert layer are a group too.
    """
    groups: list[SharedInput] = []
    latest: dict[fx.Node, SharedInput] = {}  # the last group to have read each input
    writes = functools.cache(Writes)
    for candidate in candidates:
        site = candidate.site
        if site.expert_layer and (
            group := next((found for found in groups if found[0].site.expert_layer is site.expert_layer), None)
        ):
            group.append(candidate)
            continue
        if share and (group := latest.get(site.x)):
            reason: str | None = "another linear stands between them"
            if group is groups[-1]:
                reason = _why_not_join(candidate, group, writes(site.node.graph))
            if reason is None:
                log.debug("%s shares its input with %s", candidate.layer.name, group[0].layer.name)
                group.append(candidate)
                continue
            log.debug("%s does not share its input with %s: %s", candidate.layer.name, group[0].layer.name, reason)
        latest[site.x] = [candidate]
        groups.append(latest[site.x])
    return groups


def rule_out_overwritten(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates, with an obstacle on each whose backward is meant to see a later write to an operand."""
    writes = functools.cache(Writes)

    def obstacle(candidate: Candidate) -> str | None:
        site = candidate.site
        if candidate.obstacle or candidate.recipe is None or site.fixed_recipe or candidate.gathered:
            return candidate.obstacle
        return why_overwritten(site.node, site.x, site.weight, writes(site.node.graph))

    return [candidate._replace(obstacle=obstacle(candidate)) for candidate in candidates]
