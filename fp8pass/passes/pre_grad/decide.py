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
    if site.stored:
        if not all(tensors.is_plain(fake_value(node)) for node in site.operands):
            return "an operand of its stored weight's matmul is a tensor subclass, sparse, nested or under torch.func"
        if not {fake_value(site.x).dtype, fake_value(site.node).dtype} <= {*MODEL_DTYPES}:
            return "only bfloat16, float16 and float32 are converted"
        if tensors.size_hint(site.tokens) == 0:
            return "it has no tokens"
        return site.stored.why_not_expanded(candidate.recipe) or device.why_not(candidate.recipe)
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


def _is_frozen(site: Site) -> bool:
    """Whether `quantize_` froze the layer. It then runs quantized, and is reported so, even if it is not expanded."""
    return site.stored is not None and site.stored.recipe is not None


def _decision(candidate: Candidate, reason: str | None, estimate: Estimate | None = None) -> Decision:
    site = candidate.site
    tokens, remark = tensors.static_size(site.tokens), f" ({site.experts} experts)" if site.experts else ""
    if site.stored and reason is None:
        remark = f" (expanded from {site.stored.storage.format.partition('_')[0]})"
    decision = Decision(
        name=candidate.layer.name,
        converted=reason is None,
        reason=reason or "",
        recipe=candidate.recipe,
        shape=" x ".join(map(str, ("any" if tokens is None else tokens, *site.widths))) + remark,
        training=site.training,
        min_tokens=estimate.min_tokens if estimate else None,
        predicted_speedup=estimate.speedup if estimate else None,
    )
    if reason is None or not _is_frozen(site):
        return decision
    assert site.stored is not None
    reason = f"not expanded to FP8: {reason}"
    return Decision(decision.name, True, reason, site.stored.recipe, decision.shape, site.training, frozen=True)


def device_notices(candidates: Iterable[Candidate]) -> list[str]:
    uses = {(fake_value(c.site.node).device, c.recipe): None for c in candidates if c.recipe and not _is_frozen(c.site)}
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
