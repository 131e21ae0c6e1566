"""Gather the statistics of layers' inputs a block of the model at a time, with the earlier blocks already quantized.

Models give each block arguments of its own, such as masks and positions, so the model's own forward makes every call.
It is stopped after the block in question, and the blocks before that are not computed again: the last of them returns
the result that it gave earlier, and the others return NaN. One batch is first run in full, to learn for which blocks
that shortcut is exact. Any other block, such as a decoder's that also reads the encoder's result, is reached in full.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8pass._torch.read_only import tree_leaves, tree_map_only
from fp8pass.layers.structure import Layer, outermost_blocks
from fp8pass.progress import track
from fp8pass.report import first_line

Batch = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of one call of the model
Results = dict[nn.Module, Any]  # what blocks return for one batch
_WAY_OUT = "data= takes a list of the model's inputs, each a tensor, a tuple of arguments or a dict of them"


def check_data(model: nn.Module, data: object) -> list[Batch]:
    if isinstance(data, Tensor | Mapping | str) or not isinstance(data, Iterable):
        raise TypeError(f"{_WAY_OUT}, not a {type(data).__name__}; tokenize any text, and pass one batch as [batch]")
    batches: list[Batch] = [
        ((), dict(each))
        if isinstance(each, Mapping)
        else (tuple(each) if isinstance(each, tuple | list) else (each,), {})
        for each in data
    ]
    if not batches:
        raise ValueError(f"data= is empty; {_WAY_OUT}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("this model has weights on the meta device, so it cannot run on data=; load them first")
    return batches


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _moved(tree: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)


def _blank(tensor: Tensor) -> Tensor:
    """Return a stand-in that takes no memory, and spoils whatever is computed from it."""
    return tensor.new_full((), math.nan).expand_as(tensor) if tensor.is_floating_point() else tensor


def _agree(got: object, want: object) -> bool:
    """Sums on a GPU may differ from run to run, so equality would be too much to ask."""
    pairs = zip(_tensors(got), _tensors(want), strict=True)
    return all(bool((a.float() - b.float()).norm() <= 0.01 * b.float().norm()) for a, b in pairs)


@contextlib.contextmanager
def _placed(module: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Keep a module on `device` for a while, unless that is None."""
    home = next((parameter.device for parameter in module.parameters()), device)
    if device is None or home == device:
        yield
        return
    try:
        module.to(device)
        yield
    finally:
        module.to(home)


class _Reached(Exception):
    """Ends the model's forward."""


class _Runner:
    """Runs a model as far as one of its blocks, with the blocks on `device` and the rest wherever it is."""

    def __init__(self, model: nn.Module, device: torch.device | None) -> None:
        self._model, self._device = model, device
        self._blocks = list(dict.fromkeys(outermost_blocks(model)))

    def run(self, batch: Batch, last: nn.Module | None, known: Results) -> Results:
        """Return the results of the blocks that were computed, in the order of their calls.

        If `last` is the model itself, its result is among them.
        """
        results: Results = {}

        def forward(block: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if block in known:  # a copy, since the model may change it in place
                return tree_map_only(Tensor, lambda t: t if 0 in t.stride() else t.clone(), known[block])
            result = self._compute(block, own, args, kwargs)
            if block is last:
                results[block] = result
                raise _Reached
            results.setdefault(block, tree_map_only(Tensor, Tensor.clone, result))
            return result

        args, kwargs = _moved(batch, next(self._model.parameters()).device)
        with contextlib.ExitStack() as stack, contextlib.suppress(_Reached):
            for block in self._blocks:
                if "forward" in vars(block):
                    stack.callback(setattr, block, "forward", block.forward)
                else:
                    stack.callback(delattr, block, "forward")
                block.forward = functools.partial(forward, block, block.forward)
            output = self._model(*args, **kwargs)
            results |= {self._model: output} if last is self._model else {}
        return results

    def _compute(self, block: nn.Module, forward: Callable[..., Any], *arguments: Any) -> Any:
        if self._device is None or not (given := _tensors(arguments)):
            return forward(*arguments[0], **arguments[1])
        args, kwargs = arguments if given[0].device == self._device else _moved(arguments, self._device)
        with _placed(block, self._device):
            return _moved(forward(*args, **kwargs), given[0].device)

    def survey(self, batch: Batch) -> dict[nn.Module, bool]:
        """Return the blocks in the order of their calls, each with whether the shortcut to it is exact."""
        try:
            results = self.run(batch, None, {})
        except Exception as error:
            raise ValueError(
                f"the model failed on the first item of data= ({first_line(error)}); {_WAY_OUT}"
            ) from error
        exact, known = dict.fromkeys(results, False), Results()
        for block, want in results.items():
            with contextlib.suppress(Exception):  # a model may raise anything on meeting a NaN
                exact[block] = _agree(self.run(batch, block, known)[block], want)
            known = _advanced(known, block, results)
        return exact


@torch.no_grad()
def first_output(model: nn.Module, inputs: dict[str, Tensor], device: torch.device) -> Tensor:
    """Return a model's logits, or else the first tensor that it gives. Only one block at a time is on `device`."""
    output = _Runner(model, device).run(((), inputs), model, {})[model]
    return _tensors([getattr(output, "logits", None), output])[0]


def _advanced(known: Results, block: nn.Module | None, results: Results) -> Results:
    """Return what the next block's run is to take as known, once `block` has given its result."""
    if block not in results:
        return known
    blanks = {earlier: tree_map_only(Tensor, _blank, known[earlier]) for earlier in list(known)[-1:]}
    return known | blanks | {block: results[block]}


def _moments(layers: dict[str, Layer], batches: list[Batch], run: Callable[[int], object]) -> dict[str, Tensor]:
    """Return the sum of `x.T @ x` over the inputs of each linear layer that had any. Padding is left out."""
    moments: dict[str, Tensor] = {}
    mask = None

    def add(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = _tensors((args, kwargs))[0]
        if isinstance(mask, Tensor) and mask.shape == x.shape[:-1]:
            x = x.masked_fill(mask.to(x.device)[..., None] == 0, 0)
        x = x.reshape(-1, x.shape[-1])
        if name not in moments:
            moments[name] = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float32)
        if x.is_cuda and x.dtype.itemsize == 2:  # the tensor cores' products are exact, and ten times as fast
            moments[name] += torch.mm(x.T, x, out_dtype=torch.float32)
        else:
            x = x.float()
            moments[name].addmm_(x.T, x)

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            if layer.role != "experts" and layer.module is not None:
                hooks.enter_context(
                    layer.module.register_forward_pre_hook(functools.partial(add, name), with_kwargs=True)
                )
        for index, (_, kwargs) in enumerate(batches):
            mask = kwargs.get("attention_mask")
            run(index)
    for name, moment in moments.items():
        if not moment.diagonal().isfinite().all():
            raise ValueError(f"on data=, the input of {name!r} holds a NaN or an inf; mend the data, or leave fp16")
    return {name: moment for name, moment in moments.items() if moment.diagonal().any()}


@torch.no_grad()
def visit_blocks(
    model: nn.Module,
    batches: list[Batch],
    layers: dict[str, Layer],
    convert: Callable[[str, Tensor | None], None],
    device: torch.device | None,
    progress: bool,
) -> None:
    """Call `convert` with each layer's name and moment, or None if it had no input. Then run its block once more.

    Layers outside the blocks come last, and together. The model is in eval mode meanwhile, and is not compiled.
    """
    runner, left, known = _Runner(model, device), dict(layers), [Results() for _ in batches]

    def visit(block: nn.Module | None, exact: bool) -> None:
        def run(index: int) -> Results:
            return runner.run(batches[index], block, known[index] if exact else {})

        scope = model if block is None else block
        inside = set(scope.modules())
        members = {name: left.pop(name) for name in list(left) if left[name].module in inside}
        with _placed(scope, device):
            moments = _moments(members, batches, run) if members else {}
            for name in members:
                convert(name, moments.pop(name, None))
            for index in range(len(batches)):
                known[index] = _advanced(known[index], block, run(index))

    with contextlib.ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for block, exact in track([*runner.survey(batches[0]).items(), (None, False)], "Calibrating", progress):
            if left:
                visit(block, exact)
