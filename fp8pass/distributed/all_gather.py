"""enable_fp8_all_gather_: mark the weights that FSDP2 is to gather in FP8."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import torch
from torch import nn

from fp8pass._torch.distributed import local_part, with_local_part
from fp8pass._torch.tensors import is_plain
from fp8pass.backend import Fp8Backend
from fp8pass.distributed.shard import MODELS, ShardForFp8Gather, UnshardedWeight
from fp8pass.layers.selection import Choice
from fp8pass.layers.structure import Layer, Structure, is_plain_linear, uncalled_layers, unwrapped
from fp8pass.ops import support
from fp8pass.ops.linear.gathered import why_not_gathered
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.report import Decision, Report, warn


def _destination(device: torch.device) -> torch.device:
    """Return the device to which fully_shard will move a model, which is the GPU if there is one."""
    return torch.device("cuda") if device.type in ("cpu", "meta") and torch.cuda.is_available() else device


def _why_not(layer: Layer, choice: Choice, shared: set[int], has_vocabulary: bool) -> str | None:
    if layer.frozen_recipe is not None:
        return "it is frozen, and travels as it is stored"
    if choice.recipe is None:
        return choice.reason
    if choice.pinned and all(tokens is None for _, tokens in choice.pinned):
        return "not converted in the plan"
    if reason := why_not_gathered(choice.recipe):
        return reason
    module = layer.module
    weight = dict(module.named_parameters(recurse=False) if module else ()).get("weight")
    if weight is None or not is_plain_linear(module):
        return "only the plain weight of an nn.Linear is known to be sharded by output channel and read by one matmul"
    if id(weight) in shared:
        return "another module reads its weight too, and would lose precision"
    if layer.role == "head" and has_vocabulary:
        return "a language model's head, whose logits need its weight in full precision"
    local = local_part(weight)
    if not (is_plain(local) or isinstance(local, ShardForFp8Gather)) or local.dtype not in MODEL_DTYPES:
        return f"its weight is a {type(local).__name__} of {local.dtype}, not a plain bf16, fp16 or fp32 tensor"
    if not local.numel():
        return "its weight is empty"
    device = _destination(local.device)
    return None if device.type == "meta" else support.describe(device).why_not(choice.recipe)


def _shared_weights(model: nn.Module) -> set[int]:
    uses = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    return {key for key, count in uses.items() if count > 1} | {id(layer.weight) for layer in uncalled_layers(model)}


def _save_plain(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Put a plain tensor in the state dict, since a checkpoint must not depend on fp8pass."""
    entry = state.get(f"{prefix}weight")
    if isinstance(local := local_part(entry), ShardForFp8Gather) and not isinstance(entry, nn.Parameter):
        state[f"{prefix}weight"] = with_local_part(entry, local.plain.detach())


def _keep_mark(
    unsharded: UnshardedWeight, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """Mark a loaded tensor for the FP8 gather, since with assign=True it becomes the weight."""
    entry = state.get(f"{prefix}weight")
    if metadata.get("assign_to_params_buffers") and entry is not None and is_plain(local := local_part(entry)):
        state[f"{prefix}weight"] = with_local_part(entry, ShardForFp8Gather(local.detach(), unsharded))


def _mark(module: Any, name: str, dtype: torch.dtype) -> None:
    weight, local = module.weight, local_part(module.weight)
    if not isinstance(local, ShardForFp8Gather):
        unsharded = UnshardedWeight(name, local.shape[0], local.shape[1], dtype)
        marked = with_local_part(weight, ShardForFp8Gather(local.detach(), unsharded))
        module.weight = nn.Parameter(marked, weight.requires_grad)
        module.register_state_dict_post_hook(_save_plain)
        module.register_load_state_dict_pre_hook(functools.partial(_keep_mark, unsharded))


def enable_fp8_all_gather_(model: nn.Module, backend: Fp8Backend) -> Report:
    """Make FSDP2 gather the weights that `backend` selects in FP8, at half the bytes of bf16.

    Call it on the whole model, after `parallelize_module` and before `fully_shard`. These layers are then converted
    whatever the cost model predicts. Parameters, gradients and checkpoints keep their precision.

    Returns:
        A Report whose `converted` layers are the gathered ones. The others are gathered as before.
    """
    from torch.distributed.fsdp import FSDPModule

    if not isinstance(model, nn.Module):
        raise TypeError(f"enable_fp8_all_gather_ takes an nn.Module first, not a {type(model).__name__}")
    if not isinstance(backend, Fp8Backend):
        raise TypeError(f"backend must be what fp8_backend or compile_ returned, not {backend!r}")
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            raise ValueError(
                f"{name or 'the model'} is already sharded; call enable_fp8_all_gather_ before fully_shard"
            )
    shared, decisions = _shared_weights(model), []
    has_vocabulary = any(isinstance(module, nn.Embedding) for module in model.modules())
    for name, layer in Structure(unwrapped(model)).layers.items():
        choice = backend.choose(layer)
        reason = _why_not(layer, choice, shared, has_vocabulary)
        if reason is None and choice.recipe is not None:
            _mark(layer.module, name, choice.recipe.forward.rhs.format.dtype)
        decisions.append(Decision(name, reason is None, reason or "", choice.recipe))
    MODELS.add(model)
    report = Report(decisions)
    if not report.converted:
        reasons = dict.fromkeys(decision.reason for decision in decisions if decision.recipe)
        warn(f"no weight will be gathered in FP8: {'. Or: '.join(reasons) or 'the backend selects no layer'}.")
    return report
