"""The token count from which each group of linears runs in FP8.

One batch must get one precision, since on-policy RL and DPO compare the results of several forwards. So a threshold
depends neither on whether gradients are enabled or needed, nor on whether the token count is static.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from fp8pass._torch import tensors
from fp8pass._torch.tensors import fake_value
from fp8pass.cost import cards, linears
from fp8pass.ops import support
from fp8pass.ops.matmul.plan import FEW_TOKENS
from fp8pass.ops.support import Device
from fp8pass.passes.pre_grad.group import SharedInput
from fp8pass.passes.pre_grad.match import Site

# Each distinct threshold can cost a dynamic graph a recompile, so groups share one: the break-even of this share of
# their arithmetic. Those that break even up to _SLACK times later go along, as they are small and lose little in
# between. The rest are rounded up to a power of _SLACK times it.
_SHARE, _SLACK = 0.75, 4


class Policy(NamedTuple):
    always: bool
    share: bool
    cuda_graphs: bool = False
    may_guard: bool = False
    device: Device | None = None  # `explain` decides for a card that is not there
    step_share: float = 1.0  # how much of the model this graph holds; a block or one of DDP's buckets is a small part
    # Each layer's first threshold, which stands however later compiles cut the model into graphs.
    earlier: dict[Any, int | None] | None = None

    def device_of(self, site: Site) -> Device:
        return self.device or support.describe(fake_value(site.node).device)


class Estimate:
    """What the cost model, or a plan, says of one group. A `min_tokens` of 0 means always, and None never."""

    def __init__(self, group: SharedInput, policy: Policy) -> None:
        leader, site = group[0], group[0].site
        assert leader.recipe is not None
        widths = tuple(member.site.widths[1] for member in group)
        self.group, self.tokens = group, site.tokens
        chosen = site.expert_layer.chosen * site.expert_layer.routed if site.expert_layer else None
        self.work = linears.Work(site.widths[0], widths, True, True, leader.recipe, site.experts, chosen)
        if site.stored:
            self.work = self.work._replace(
                grad_weight=False, stored_bits=8 if site.stored.storage.format == "int8" else 4
            )
        self.rates = None if leader.recipe.simulated else cards.rates_of(policy.device_of(site))
        self.keys = [(m.layer.name, m.site.widths, m.recipe, self.rates, policy.cuda_graphs) for m in group]

        needed = (site.training and fake_value(operand).requires_grad for operand in (site.x, site.weight))
        actual, count = self.work._replace(grad_input=next(needed), grad_weight=next(needed)), self.count
        self.speedup = round(linears.speedup(self.rates, actual, count), 2) if self.rates and count else None

        pinned, fixed = dict(leader.choice.pinned), site.fixed_recipe or leader.gathered
        self.planned = bool(pinned) and not fixed
        self.min_tokens: int | None = 0
        if self.planned:
            self.min_tokens = pinned.get(True, pinned.get(False))
        elif self.rates and not policy.always and not fixed:
            self.min_tokens = linears.break_even(self.rates, self.work)

    @property
    def count(self) -> int | None:
        return tensors.size_hint(self.tokens)

    def why_slower(self, may_guard: bool) -> str | None:
        """Return why the group keeps its precision in this graph, if it does. A dynamic count gets a guard."""
        remedy = "" if self.planned else "; when='always' converts it"
        if self.min_tokens == 0:
            return None
        if self.min_tokens is None:
            lost = "not converted in the plan" if self.planned else "FP8 is predicted to lose at any token count"
            return lost + remedy
        if self.count is None:
            return f"its token count depends on the data, so a gain cannot be predicted{remedy}"
        if (self.tokens if may_guard else self.count) >= self.min_tokens:
            return None
        basis = "the plan uses FP8" if self.planned else "FP8 is predicted to win"
        return f"{basis} only from {self.min_tokens} tokens{remedy}"


def _allow_for_host(peers: Sequence[Estimate], step_share: float) -> None:
    """Launches overlap with the GPU's work on other layers, so the host is judged over all that see these tokens."""
    works = tuple(peer.work for peer in peers)
    for rates in {peer.rates for peer in peers if peer.rates and peer.min_tokens and not peer.planned}:
        busy = linears.keeps_gpu_busy(rates, works, step_share)
        for peer in peers:
            if peer.rates == rates and peer.min_tokens and not peer.planned:
                peer.min_tokens = max(peer.min_tokens, busy * peer.work.rows_per_token)


def _round_to_shared(peers: Sequence[Estimate]) -> None:
    """A plan's thresholds are kept as they are wherever that costs no guard."""
    sizes = sorted((peer.min_tokens, peer.work.inputs * sum(peer.work.outputs)) for peer in peers if peer.min_tokens)
    left = _SHARE * sum(size for _, size in sizes)
    shared = next((threshold for threshold, size in sizes if (left := left - size) <= 0), 0)
    for peer in peers:
        if peer.min_tokens and not (peer.planned and tensors.static_size(peer.tokens) is not None):
            steps = math.ceil(math.log2(peer.min_tokens / shared) / math.log2(_SLACK))
            peer.min_tokens = shared * _SLACK**steps if steps > 1 else shared


def _by_count(estimates: Iterable[Estimate], count: Callable[[Estimate], Any]) -> Iterable[list[Estimate]]:
    peers = defaultdict(list)
    for estimate in estimates:
        peers[str(count(estimate))].append(estimate)
    return peers.values()


def estimate_all(groups: Sequence[SharedInput], policy: Policy) -> list[Estimate]:
    estimates = [Estimate(group, policy) for group in groups]
    if not policy.cuda_graphs:
        for peers in _by_count(estimates, lambda estimate: estimate.tokens // estimate.work.rows_per_token):
            _allow_for_host(peers, policy.step_share)
    for peers in _by_count(estimates, lambda estimate: estimate.tokens):
        _round_to_shared(peers)
    for estimate in estimates:  # for few tokens, a kernel that reads the stored weight as it is moves the fewest bytes
        if estimate.work.stored_bits and estimate.min_tokens is not None and not (policy.always or estimate.planned):
            estimate.min_tokens = max(estimate.min_tokens, FEW_TOKENS + 1)
    earlier = {} if policy.earlier is None else policy.earlier
    for estimate in estimates:
        if estimate.min_tokens != 0 and not estimate.planned:
            estimate.min_tokens = next((earlier[key] for key in estimate.keys if key in earlier), estimate.min_tokens)
            earlier.update(dict.fromkeys(estimate.keys, estimate.min_tokens))
    return estimates


def share_of_step(graph: fx.Graph, models: Iterable[nn.Module]) -> float:
    """Return how much of a step a graph stands for, judged by its share of its models' parameters."""
    inputs = map(fake_value, graph.find_nodes(op="placeholder"))
    own = sum(tensors.size_hint(value.numel()) for value in inputs if isinstance(value, nn.Parameter))
    total = sum(parameter.numel() for model in models for parameter in model.parameters())
    return min(1.0, own / total) if total else 1.0
