"""Run our head where TRL would run its own, and return the same per-token log-probabilities and metrics.

The positions that have labels are found before the backbone runs. That is the only wait for the GPU, and it comes
while there is little work in the GPU's queue. Each call that our head cannot serve goes to TRL's own forward.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8pass._torch.distributed import is_dtensor, local_part
from fp8pass._torch.tensors import is_plain
from fp8pass.backend import Fp8Backend
from fp8pass.compiling import trl_forward
from fp8pass.cost import cards
from fp8pass.cost.head import HeadWork
from fp8pass.kernels.cross_entropy import ENTROPY, IS_TOP1, LOG_SUM_SQ_PROBS, MEAN_LOGIT, Loss
from fp8pass.layers.structure import Layer, named_modules
from fp8pass.ops import support
from fp8pass.ops.autograd import first_order_only
from fp8pass.ops.disabling import is_disabled
from fp8pass.ops.head.cross_entropy import losses_and_metrics, why_no_fp8_gradients
from fp8pass.passes.pre_grad.head import apply_threshold, why_recipe_declines
from fp8pass.report import Decision

_IGNORED = -100
_COLUMNS = {"entropy": ENTROPY, "log_sum_sq_probs": LOG_SUM_SQ_PROBS, "mean_logits": MEAN_LOGIT, "is_top1": IS_TOP1}
_ENTROPY_CHUNK = 8192  # how many classes TRL's head takes at a time when it computes the entropy's gradient for us


class _Labelled(NamedTuple):
    """The positions of a batch that have a label."""

    mask: Tensor  # (batch, scored positions), where the last position is not scored unless the labels came shifted
    slots: Tensor  # their indices in the flattened mask
    rows: Tensor  # their indices in the flattened hidden states
    target: Tensor
    length: int  # of the hidden states


def _labelled(labels: Tensor, shifted: bool) -> _Labelled:
    scored = labels if shifted else labels[:, 1:]
    mask = scored != _IGNORED
    slots = mask.flatten().nonzero()[:, 0]
    rows = slots if shifted else slots + slots // max(1, mask.shape[1])
    return _Labelled(mask, slots, rows, scored.flatten()[slots].long(), labels.shape[1])


class _EntropyGradient(torch.autograd.Function):
    """Makes the entropy differentiable. Autograd comes here only if a loss depends on it, as an entropy bonus does."""

    @staticmethod
    def forward(ctx: Any, entropy: Tensor, recompute: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.recompute = recompute
        ctx.save_for_backward(*operands)
        return entropy.clone()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        if grad is None:  # DDP sends this through every output when it looks for unused parameters
            return (None,) * len(ctx.needs_input_grad)
        pairs = zip(ctx.saved_tensors, needs, strict=True)
        operands = [tensor if tensor is None else tensor.detach().requires_grad_(needed) for tensor, needed in pairs]
        with torch.enable_grad():
            ctx.recompute(*operands).backward(grad)
        return None, None, *(tensor if tensor is None else tensor.grad for tensor in operands)


class _Head:
    """Our head for one model that has TRL's forward. `root` is the model whose layer names count."""

    def __init__(self, model: nn.Module, root: nn.Module, backend: Fp8Backend, options: trl_forward.TrlOptions) -> None:
        self._model, self._root, self._backend, self._options = model, root, backend, options
        self._layers: dict[nn.Module, Layer] = {}
        self._recorded: set[Decision] = set()
        self._obstacle: str | None = None  # a reason that holds for every call

    def install_(self, original: FunctionType, autocast: trl_forward.Autocast | None) -> None:
        model, options = self._model, self._options
        # When the whole forward is compiled, Dynamo traces the backbone and leaves these two alone.
        plan, score = torch.compiler.disable(self._plan), torch.compiler.disable(self._score)

        @functools.wraps(original)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            ours = module is model and kwargs.get("fused_lm_head")  # a deep copy shares this function
            if not ours or (labelled := plan(kwargs)) is None:
                return original(module, *args, **kwargs)
            inputs = {key: value for key, value in kwargs.items() if key not in (original.__kwdefaults__ or ())}
            inputs["use_cache"] = False
            if getattr(options.text_config, "output_router_logits", False):
                inputs.setdefault("output_router_logits", True)
            return score(getattr(model, options.backbone_attr)(*args, **inputs), labelled, inputs | kwargs)

        if not trl_forward.replace_(model, original, forward, autocast):
            self._obstacle = "another wrapper stands around TRL's forward; call compile_(trainer) before adding it"
            self._plan({})

    def _module(self) -> Any:
        """PEFT and FSDP replace the head, so it is looked up for each call."""
        return self._model.get_output_embeddings()  # type: ignore[operator]

    def _layer(self, head: nn.Module) -> Layer:
        """Return the linear that holds the head's weight, which is inside the head if PEFT has wrapped that."""
        if head not in self._layers:
            holders = [module for module in head.modules() if getattr(module, "weight", None) is head.weight]
            module = holders[-1] if holders else head
            self._layers[head] = Layer(named_modules(self._root).get(module, "lm_head"), module, "head")
        return self._layers[head]

    def _why_not(self, weight: Tensor, kwargs: dict[str, Any]) -> str | None:
        if self._obstacle:
            return self._obstacle
        if self._options.cast_lm_head_to_fp32:
            return "cast_lm_head_to_fp32=True asks for an fp32 head"
        if kwargs.get("support_ids") is not None or kwargs.get("score_ids") is not None:
            return "the call has support_ids or score_ids"
        if hasattr(weight, "ds_id"):
            return "DeepSpeed has sharded its weight"
        if not is_plain(local_part(weight)):
            return f"its weight is a {type(weight).__name__}"
        return why_no_fp8_gradients(weight, weight.dtype, support.describe(weight.device))

    def _record(self, decision: Decision) -> None:
        if decision not in self._recorded:
            self._recorded.add(decision)
            shown = replace(decision, reason=decision.reason and f"TRL's own head runs: {decision.reason}")
            self._backend.coverage.ran([shown], {}, None)

    def _plan(self, kwargs: dict[str, Any]) -> _Labelled | None:
        """Return the positions to score if our head serves this call. The report hears of each decision."""
        head, shifted = self._module(), kwargs.get("shift_labels") is not None
        layer, weight, labels = self._layer(head), head.weight, kwargs.get("shift_labels" if shifted else "labels")
        choice = self._backend.selection.choose(layer, with_loss=True)
        if choice.recipe is None or is_disabled():
            return None
        classes, features = (0, 0) if weight.dim() != 2 else weight.shape
        trains_head = any(tensor is not None and tensor.requires_grad for tensor in (weight, head.bias))
        work = HeadWork(features, classes, True, trains_head, replaces_trl=True)
        shape = f"any x {features} x {classes}"
        decision = Decision(layer.name, False, "", choice.recipe, shape, training=True, with_loss=True)
        if reason := self._why_not(weight, kwargs) or why_recipe_declines(choice.recipe, work):
            self._record(replace(decision, reason=reason))
            return None
        if labels is None or not len((labelled := _labelled(labels.to(weight.device), shifted)).target):
            return None
        if not torch.is_grad_enabled():  # this uses no FP8, and gives a reference the arithmetic of its policy
            return labelled
        rates, always = cards.rates_of(support.describe(weight.device)), self._backend.policy.always
        decision = apply_threshold(decision, choice, rates, work, len(labelled.target), always)
        self._record(decision)
        return labelled if decision.converted else None

    def _score(self, backbone_output: Any, labelled: _Labelled, kwargs: dict[str, Any]) -> Any:
        """Return TRL's output, in which each per-token field is zero at the positions that have no label."""
        from trl.trainer.utils import FusedCausalLMOutput

        hidden, (mask, slots, rows, target, length) = backbone_output.last_hidden_state, labelled
        if hidden.shape[:2] != (len(mask), length):
            raise ValueError(
                f"the labels have shape {(len(mask), length)} and the hidden states {tuple(hidden.shape)}; "
                "pass one label for each position"
            )
        losses, metrics = self._run(hidden.to(rows.device).flatten(0, 1).index_select(0, rows), target)
        values = {"log_probs": -losses} | {name: metrics[name] for name in self._options.outputs if name in metrics}
        fields = {
            name: value.new_zeros(mask.numel()).index_copy_(0, slots, value).view(mask.shape)
            for name, value in values.items()
        }
        count = kwargs.get("num_items_in_batch")
        loss = losses.sum() / (len(target) if count is None else count)
        if kwargs.get("output_router_logits"):
            fields["aux_loss"] = self._balancing_loss(backbone_output.router_logits, kwargs.get("attention_mask"), loss)
            coefficient = kwargs.get("router_aux_loss_coef")
            default = getattr(self._options.text_config, "router_aux_loss_coef", 0.0)
            loss = loss + (default if coefficient is None else coefficient) * fields["aux_loss"]
        return FusedCausalLMOutput(loss=loss, label_mask=mask, **fields)

    def _run(self, x: Tensor, target: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each token's loss, and its metrics under TRL's names."""
        head, options, kind = self._module(), self._options, x.device.type
        weight, bias = (tensor.full_tensor() if is_dtensor(tensor) else tensor for tensor in (head.weight, head.bias))
        if options.vocab_size is not None:
            weight, bias = weight[: options.vocab_size], bias if bias is None else bias[: options.vocab_size]
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        # TRL divides by the temperature after the soft cap, which is the same as dividing both the scale and the cap.
        scale, cap = (
            value / options.temperature for value in (options.logit_scale, options.final_logit_softcapping or 0)
        )
        losses, columns = losses_and_metrics(
            x, weight, bias, target, dtype, Loss(len(weight), _IGNORED, 0.0, scale, cap)
        )
        metrics = {name: columns[:, column - ENTROPY] for name, column in _COLUMNS.items()}
        metrics["is_top1"] = metrics["is_top1"].bool()
        if losses.requires_grad and "entropy" in options.outputs:
            recompute = functools.partial(self._entropy, dtype, target)
            metrics["entropy"] = _EntropyGradient.apply(metrics["entropy"], recompute, x, weight, bias)
        return losses, metrics

    def _entropy(self, dtype: torch.dtype, target: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Compute the entropy with TRL's head, for its gradient. That head then takes over, as both would be slower."""
        from trl.kernels import ChunkedLogProbFunction

        self._obstacle = "the loss depends on the entropy, for which there is no FP8 gradient"
        options = self._options
        transform = (options.temperature, _ENTROPY_CHUNK, options.final_logit_softcapping, options.logit_scale)
        return ChunkedLogProbFunction.apply(
            x.to(dtype), weight, bias, target, *transform, ("entropy",), None, None, None
        )[1]

    def _balancing_loss(self, router_logits: tuple[Tensor, ...] | None, mask: Tensor | None, like: Tensor) -> Any:
        """Return the routers' load-balancing loss, for which TRL uses Mixtral's function in every family."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        if not router_logits:
            return like.new_zeros(())
        experts, chosen = router_logits[0].shape[-1], self._options.text_config.num_experts_per_tok
        return load_balancing_loss_func(router_logits, experts, chosen, mask)


def install_(root: nn.Module, backend: Fp8Backend, autocast: trl_forward.Autocast | None) -> None:
    """Give our head to each module in `root` that has TRL's forward. `autocast` comes from the accelerator."""
    for model in root.modules():
        if (original := trl_forward.find(model)) is None:
            continue
        if options := trl_forward.options_of(original):
            _Head(model, root, backend, options).install_(original, autocast)
        else:
            backend.coverage.note(
                "TRL's own head runs, since this release of TRL has options that fp8pass cannot read."
            )
