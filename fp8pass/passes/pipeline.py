"""The passes that run inside Inductor, in order. The backend and `explain` both take them from this table."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from fp8pass._torch import inductor, torch_release
from fp8pass._torch.inductor import JOINT, POST_GRAD
from fp8pass.ops.library import register_with_inductor, source_hash
from fp8pass.ops.linear.frozen import FROZEN_LINEAR
from fp8pass.passes.joint import saved_activations
from fp8pass.passes.joint.overwritten_inputs import snapshot_overwritten_inputs
from fp8pass.passes.joint.sharded_weights import cast_weights_in_backward
from fp8pass.passes.joint.share_frozen import share_launches, share_quantizes
from fp8pass.passes.joint.thin_products import keep_thin_products
from fp8pass.passes.post_grad import cudnn_workaround
from fp8pass.passes.post_grad.accumulate_gradients import accumulate_gradients
from fp8pass.passes.post_grad.batch_launches import batch_launches
from fp8pass.passes.post_grad.fuse_quantize import fuse_producers
from fp8pass.passes.post_grad.overwrite_inputs import overwrite_spent_inputs
from fp8pass.passes.reuse_casts import mark_weight_casts, reuse_weight_casts
from fp8pass.report import log


class Features(NamedTuple):
    """The user's options and the facts about a graph that decide which passes it gets."""

    fuse: bool = True
    share: bool = True
    fp8_activations: bool = False
    checkpointed: bool = False
    sharded: bool = False  # a weight is split among ranks or among experts
    plain_backward: bool = False  # autograd calls one generated backward, and gets its outputs as they are
    reused_weights: tuple[int, ...] = ()  # the positions of the parameters whose casts outlast a micro-batch
    batch: bool = True  # `explain` first reads each layer's time, which a batch would mix with the others'


class Pass(NamedTuple):
    stage: str
    run: Callable[..., None]
    applies: Callable[[Features], bool]
    arguments: Callable[[Features], tuple[Any, ...]] = lambda has: ()  # after the graph


def _needs_cudnn_workaround(features: Features) -> bool:
    return torch_release() < cudnn_workaround.FIXED_IN


PIPELINE = (
    Pass(JOINT, snapshot_overwritten_inputs, lambda has: True),
    Pass(JOINT, share_quantizes, lambda has: has.fuse and has.share),
    Pass(JOINT, share_launches, lambda has: has.fuse and has.share),
    Pass(JOINT, saved_activations.expose_cast_factors, lambda has: has.fuse),
    Pass(JOINT, saved_activations.keep_norm_inputs, lambda has: has.fuse),
    Pass(JOINT, keep_thin_products, lambda has: has.fuse and has.checkpointed),
    Pass(JOINT, saved_activations.store_activations_in_fp8, lambda has: has.fp8_activations),
    Pass(JOINT, cast_weights_in_backward, lambda has: has.sharded),
    Pass(JOINT, mark_weight_casts, lambda has: bool(has.reused_weights), lambda has: (has.reused_weights,)),
    Pass(POST_GRAD, reuse_weight_casts, lambda has: bool(has.reused_weights)),
    Pass(POST_GRAD, cudnn_workaround.copy_sliced_attention_gradients, _needs_cudnn_workaround),
    Pass(POST_GRAD, cudnn_workaround.separate_attention_plans, _needs_cudnn_workaround),
    Pass(POST_GRAD, saved_activations.separate_quantizes, lambda has: has.fp8_activations),
    Pass(POST_GRAD, fuse_producers, lambda has: has.fuse),
    Pass(POST_GRAD, overwrite_spent_inputs, lambda has: has.fuse and has.checkpointed),
    Pass(POST_GRAD, batch_launches, lambda has: has.fuse and has.batch),
    Pass(POST_GRAD, accumulate_gradients, lambda has: has.fuse and has.plain_backward),
)


def _logged(run: Callable[..., None], *arguments: Any) -> Callable[[fx.Graph], None]:
    @functools.wraps(run)
    def logged(graph: fx.Graph) -> None:
        before, start = len(graph.nodes), time.perf_counter()
        run(graph, *arguments)
        log.debug("%s: %d nodes to %d in %.3f s", run.__name__, before, len(graph.nodes), time.perf_counter() - start)

    return logged


def with_passes(user_settings: dict[str, Any], features: Features) -> dict[str, Any]:
    """Return Inductor's settings for a graph that has converted or frozen layers."""
    register_with_inductor()
    settings: dict[str, Any] = {inductor.STATIC_LAUNCH: True}
    if features.checkpointed:
        # FP8 turns a last-bit difference between a forward and its recomputation into a 6% one.
        settings[inductor.EMULATE_CASTS] = True
    settings.update(user_settings)
    for stage in (JOINT, POST_GRAD):
        entries = [entry for entry in PIPELINE if entry.stage == stage and entry.applies(features)]
        passes = [_logged(entry.run, *entry.arguments(features)) for entry in entries]
        inductor.add_passes(settings, stage, passes, source_hash())  # even none mark the graph as ours
    return settings


def _for_frozen_inference(graph: fx.Graph) -> None:
    if not inductor.is_partitioned(graph) and any(inductor.traced_from(node) == FROZEN_LINEAR for node in graph.nodes):
        for run in (share_quantizes, share_launches, fuse_producers):
            _logged(run)(graph)


@functools.cache
def extend_plain_compiles() -> None:
    """From now on plain torch.compile shares and fuses for frozen layers too, in graphs that need no gradient.

    This serves a frozen model that someone else's code compiles, with no way to name a backend. Any graph without a
    frozen layer is left as it is.
    """
    inductor.add_to_plain_compiles(_for_frozen_inference, source_hash())
