"""Sites and the user's choices to groups that are converted, and a Decision for every site. Edits nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from fp8pass._torch import tensors
from fp8pass._torch.distributed import GatheredWeight, TaggedTensor, is_dtensor, local_part
from fp8pass._torch.tensors import fake_value
from fp8pass.ops import support
from fp8pass.ops.experts.stacks import why_not_grouped
from fp8pass.ops.linear.sharding import why_not_local
from fp8pass.ops.support import MODEL_DTYPES, Device
from fp8pass.passes.pre_grad.group import Candidate, SharedInput, group_by_input
from fp8pass.passes.pre_grad.match import Site
from fp8pass.passes.pre_grad.thresholds import Estimate, Policy, estimate_all
from fp8pass.report import Decision, log


def _by_outputs(site: Site) -> Tensor:
    weight = fake_value(site.weight)
    return weight.t() if site.transposed and is_dtensor(weight) else weight


def _why_not(candidate: Candidate, device: Device) -> str | None:
    site = candidate.site
    if candidate.recipe is None or candidate.obstacle:
        return candidate.obstacle if candidate.recipe else candidate.choice.reason
    for value in map(fake_value, site.operands):
        local = local_part(value)
        if isinstance(local, TaggedTensor):
            return "its weight is marked for the FP8 all-gather, but FSDP2 does not manage it; call fully_shard"
        if not (tensors.is_plain(local) or isinstance(local, GatheredWeight)):
            return f"an operand is a {type(local).__name__} that is a subclass, sparse, nested or under torch.func"
        if value.dtype not in MODEL_DTYPES:
            return f"an operand is {value.dtype}; only bfloat16, float16 and float32 are converted"
    if site.expert_layer:
        return None
    if site.stacked:
        if any(map(is_dtensor, map(fake_value, [*site.operands, site.offsets]))):
            return "its grouped matmul takes a DTensor; give it each rank's own experts with to_local()"
        return why_not_grouped(fake_value(site.weight), candidate.recipe, device)
    if reason := why_not_local(fake_value(site.x), _by_outputs(site), fake_value(site.bias)):
        return reason
    if not candidate.recipe.reuses_rows and tensors.size_hint(site.tokens) is None:
        return "its token count depends on the data, which only the row-wise and tensor-wise FP8 recipes allow"
    return device.why_not(candidate.recipe)


def _decision(candidate: Candidate, reason: str | None, estimate: Estimate | None = None) -> Decision:
    site = candidate.site
    tokens, experts = tensors.static_size(site.tokens), f" ({site.experts} experts)" if site.experts else ""
    return Decision(
        name=candidate.layer.name,
        converted=reason is None,
        reason=reason or "",
        recipe=candidate.recipe,
        shape=" x ".join(map(str, ("any" if tokens is None else tokens, *site.widths))) + experts,
        training=site.training,
        min_tokens=estimate.min_tokens if estimate else None,
        predicted_speedup=estimate.speedup if estimate else None,
    )


def device_notices(candidates: Iterable[Candidate]) -> list[str]:
    uses = {(fake_value(c.site.node).device, c.recipe): None for c in candidates if c.recipe is not None}
    return list(dict.fromkeys(notice for at, recipe in uses if (notice := support.describe(at).notice(recipe))))


def decide(candidates: Sequence[Candidate], policy: Policy) -> tuple[list[SharedInput], list[Decision]]:
    """Return the groups to convert, and each candidate's Decision. Candidates come graph by graph, in order."""
    reasons = {candidate.site: _why_not(candidate, policy.device_of(candidate.site)) for candidate in candidates}
    decisions = {c.site: _decision(c, reasons[c.site]) for c in candidates if reasons[c.site] is not None}
    groups = group_by_input([candidate for candidate in candidates if reasons[candidate.site] is None], policy.share)
    accepted = []
    for estimate in estimate_all(groups, policy):
        reason = estimate.why_slower(policy.may_guard)
        decisions |= {member.site: _decision(member, reason, estimate) for member in estimate.group}
        if reason is None:
            accepted.append(estimate.group)
    for decision in (ordered := [decisions[candidate.site] for candidate in candidates]):
        log.debug("%s (%s): %s", decision.name, decision.shape, decision.reason or decision.precision)
    return accepted, ordered
