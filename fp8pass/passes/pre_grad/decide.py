"""Sites and the user's choices to groups that are converted, and a Decision for every site. Edits nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from fp8pass._torch import tensors
from fp8pass._torch.distributed import GatheredWeight, TaggedTensor, is_dtensor, local_part
from fp8pass._torch.tensors import fake_value
from fp8pass.cost import cards, linears
from fp8pass.ops import support
from fp8pass.ops.linear_experts import why_not_grouped
from fp8pass.ops.sharding import why_not_local
from fp8pass.ops.support import MODEL_DTYPES, Device
from fp8pass.passes.pre_grad.group import Candidate, SharedInput, group_by_input
from fp8pass.passes.pre_grad.match import Site
from fp8pass.report import Decision

# With a dynamic token count, one threshold stands for all: the break-even of this share of the arithmetic. Groups that
# break even up to _SLACK times later go along, since they are small and lose little in between.
_SHARE, _SLACK = 0.75, 4


class Policy(NamedTuple):
    always: bool
    share: bool
    cuda_graphs: bool = False
    may_guard: bool = False
    device: Device | None = None  # `explain` decides for a card that is not there
    bucket: bool = False  # the graph is one of the many pieces that DDP makes of a step

    def device_of(self, site: Site) -> Device:
        return self.device or support.describe(fake_value(site.node).device)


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
    if site.offsets is not None:
        if any(map(is_dtensor, map(fake_value, [*site.operands, site.offsets]))):
            return "its grouped matmul takes a DTensor; give it each rank's own experts with to_local()"
        return why_not_grouped(fake_value(site.weight), candidate.recipe, device)
    if reason := why_not_local(fake_value(site.x), _by_outputs(site), fake_value(site.bias)):
        return reason
    if not candidate.recipe.reuses_rows and tensors.size_hint(site.tokens) is None:
        return "its token count depends on the data, which only the row-wise and tensor-wise FP8 recipes allow"
    return device.why_not(candidate.recipe)


class _Estimate:
    def __init__(self, group: SharedInput, policy: Policy) -> None:
        leader = group[0]
        site = leader.site
        assert leader.recipe is not None
        self.group, self.tokens, self.count_key = group, site.tokens, str(site.tokens)
        self.work = linears.Work(
            inputs=site.widths[0],
            outputs=tuple(member.site.widths[1] for member in group),
            grad_input=site.training and fake_value(site.x).requires_grad,
            grad_weight=site.training and fake_value(site.weight).requires_grad,
            recipe=leader.recipe,
            experts=site.experts,
        )
        card = None if leader.recipe.simulated else cards.rates_of(policy.device_of(site))
        count = tensors.size_hint(self.tokens)
        self.speedup = round(linears.speedup(card, self.work, count), 2) if card and count else None
        pinned = dict(leader.choice.pinned)
        settled = site.fixed_recipe or leader.gathered
        self.planned = site.training in pinned and not settled
        self.min_tokens: int | None = 0
        if self.planned:
            self.min_tokens = pinned[site.training]
        elif card and not policy.always and not settled:
            self.min_tokens = linears.break_even(card, self.work)
        self.card = card

    def allow_for_host(self, estimates: Sequence[_Estimate], bucket: bool) -> None:
        """Launches overlap with the GPU's work on other layers, so the host is judged over the whole graph."""
        if self.card and self.min_tokens and not self.planned:
            works = tuple(other.work for other in self.peers(estimates))
            self.min_tokens = max(self.min_tokens, linears.keeps_gpu_busy(self.card, works, bucket))

    def peers(self, estimates: Sequence[_Estimate]) -> list[_Estimate]:
        return [other for other in estimates if other.count_key == self.count_key]

    @property
    def size(self) -> int:
        return self.work.inputs * sum(self.work.outputs)


def _shared_threshold(estimates: Sequence[_Estimate]) -> int:
    ordered = sorted((estimate.min_tokens, estimate.size) for estimate in estimates if estimate.min_tokens)
    left = _SHARE * sum(size for _, size in ordered)
    return next(threshold for threshold, size in ordered if (left := left - size) <= 0)


def _why_slower(estimate: _Estimate, estimates: Sequence[_Estimate], policy: Policy) -> str | None:
    if estimate.min_tokens == 0:
        return None
    basis, remedy = (
        ("the plan uses", "") if estimate.planned else ("FP8 is predicted to win", "; when='always' converts it")
    )
    if estimate.min_tokens is None:
        return (
            "not converted in the plan" if estimate.planned else f"FP8 is predicted to lose at any token count{remedy}"
        )
    count, threshold = tensors.size_hint(estimate.tokens), estimate.min_tokens
    if count is None:
        return f"its token count depends on the data, so a gain cannot be predicted{remedy}"
    enough = count >= threshold
    if tensors.static_size(estimate.tokens) is None:
        shared = _shared_threshold(estimate.peers(estimates))
        if threshold > _SLACK * shared:
            return (
                f"{basis} only from {threshold} tokens, long after the other layers, and the count is dynamic{remedy}"
            )
        threshold = shared
        enough = bool(estimate.tokens >= shared) if policy.may_guard else count >= shared
    return None if enough else f"{basis}{' FP8' if estimate.planned else ''} only from {threshold} tokens{remedy}"


def _decision(candidate: Candidate, reason: str | None, estimate: _Estimate | None = None) -> Decision:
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
    """The groups to convert, and each candidate's Decision. Candidates of one graph are consecutive and in order."""
    reasons = {candidate.site: _why_not(candidate, policy.device_of(candidate.site)) for candidate in candidates}
    decisions = {c.site: _decision(c, reasons[c.site]) for c in candidates if reasons[c.site] is not None}
    groups = group_by_input([candidate for candidate in candidates if reasons[candidate.site] is None], policy.share)
    estimates = [_Estimate(group, policy) for group in groups]
    if not policy.cuda_graphs:
        for estimate in estimates:
            estimate.allow_for_host(estimates, policy.bucket)
    accepted = []
    for estimate in estimates:
        reason = _why_slower(estimate, estimates, policy)
        decisions |= {member.site: _decision(member, reason, estimate) for member in estimate.group}
        if reason is None:
            accepted.append(estimate.group)
    return accepted, [decisions[candidate.site] for candidate in candidates]
