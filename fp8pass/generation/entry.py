"""Put our loop behind `generate()` of one model instance, and keep what its calls share."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from fp8pass.cuda_graphs import Pool

if TYPE_CHECKING:
    from fp8pass.generation.decoder import Decoder

_ATTRIBUTES = ("generate", "__getstate__")


class Calls(Protocol):
    """What generation needs of the calls that `compile_` installs."""

    blocks: set[nn.Module]
    without_replay: str | None  # why the options of `compile_` rule our loop out

    def note(self, message: str) -> None: ...

    def varying(self, rows: int, length: int) -> AbstractContextManager[None]:
        """Compile the calls inside for any length in place of this one."""

    def eagerly(self) -> AbstractContextManager[None]:
        """Run the calls inside as if `compile_` had not been called."""


class Generation:
    """Stands for a model's `generate`."""

    def __init__(self, model: Any, calls: Calls, enabled: bool) -> None:
        self._plain = model.generate
        functools.update_wrapper(self, self._plain, updated=())
        self.model, self.calls, self.note, self._enabled = model, calls, calls.note, enabled
        self.decoder: Decoder | None = None
        self._pool: Pool | None = None
        self._may_capture, self._lock = True, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.model, "generate")

    def release(self) -> None:
        """Free the cache and the graph, as soon as no call is using them."""
        self.decoder = None

    def pool(self, device: torch.device) -> Pool | None:
        """Return the graphs' memory, which holds one step's temporaries.

        It outlives the cache, because torch reuses an abandoned pool only once it has run out of memory.
        """
        if device.type != "cuda" or not self._may_capture:
            return None
        if self._pool is None or self._pool.stream != torch.cuda.current_stream(device):
            self._pool = Pool(device.index)
        return self._pool

    def drop_pool(self, for_good: bool) -> None:
        self._pool, self._may_capture = None, not for_good

    def stand_down(self, reason: object) -> None:
        self.release()
        self.note(f"generate() ran transformers' own loop, because {reason}.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled:
            with self.calls.eagerly():
                return self._plain(*args, **kwargs)
        if self._lock.acquire(blocking=False):
            try:
                if (generate := self._with_our_loop(args, kwargs)) is not None:
                    return generate()
            except BaseException:
                self.release()  # it may be half grown
                raise
            finally:
                self._lock.release()
        else:
            self.note("generate() ran transformers' own loop, because another call was running.")
        return self._plain(*args, **kwargs)

    def _with_our_loop(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        import transformers

        from fp8pass.generation import loop, support

        model, signature = self.model, inspect.signature(transformers.GenerationMixin.generate)
        try:
            if self.calls.without_replay or type(model).generate is not transformers.GenerationMixin.generate:
                raise support.NotCovered(self.calls.without_replay or "the model has its own generate")
            named = signature.bind(model, *args, **kwargs).arguments
            others, streamer = dict(named.pop("kwargs", {})), named.get("streamer")
            if named.get("custom_generate") is not None or others.get("cache_implementation") == "paged":
                raise support.NotCovered("the call names a loop of its own")
            mode = (named.get("synced_gpus"), named.get("assistant_model"), streamer)
            settings = dict(others)
            mode_options = model._extract_generation_mode_kwargs(None, settings, *mode)
            config = model._prepare_generation_config(named.get("generation_config"), **settings)[0]
            support.check_request(model, config, mode_options)
            modules = support.check_modules(model, self.calls.blocks)
        except support.NotCovered as reason:
            self.stand_down(reason)
            return None
        if config.stop_strings is not None and "tokenizer" in mode_options:  # transformers drops it for a custom loop
            criterion = transformers.StopStringCriteria(mode_options["tokenizer"], config.stop_strings)
            given = named.get("stopping_criteria") or ()
            named |= {"stopping_criteria": transformers.StoppingCriteriaList([criterion, *given]), "stop_strings": None}

        def decode(model: nn.Module, input_ids: Tensor, **inputs: Any) -> Any:
            rules = {name: inputs.pop(name) for name in ("logits_processor", "stopping_criteria", "generation_config")}
            return loop.decode(self, modules, streamer, input_ids, rules, inputs)

        del named["self"]
        return functools.partial(self._plain, **others | named | {"custom_generate": decode})


def _state_without_ours(model: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in type(model).__getstate__(model).items() if name not in _ATTRIBUTES}


def install_(model: nn.Module, calls: Calls, enabled: bool) -> Generation | None:
    """Replace `generate` if the model is from transformers. Its copies and pickles do not get the replacement."""
    attributes, library = vars(model), sys.modules.get("transformers.generation.utils")
    if library is None or not isinstance(model, library.GenerationMixin):
        return None
    if isinstance(attributes.get("generate"), Generation):
        del attributes["generate"]
    if "generate" in attributes:
        calls.note("generate() was left as it is, because other code has replaced it.")
        return None
    attributes.update(generate=Generation(model, calls, enabled))
    attributes.update(__getstate__=functools.partial(_state_without_ours, model))
    return attributes["generate"]
