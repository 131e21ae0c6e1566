"""Every attribute of torch that fp8pass replaces, each with the releases that need it and its cause.

Importing this module replaces nothing. `apply` installs a group of patches when fp8pass first needs it, and they stay
for the life of the process. docs/process.md lists them for users, and tests/test_process.py holds that list.
"""

from __future__ import annotations

import contextvars
import functools
import pkgutil
import threading
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

from torch import fx

from fp8pass._torch import direct_launch, thread_state, torch_release

STATIC_LAUNCH = "static_launch_user_defined_triton_kernels"  # Inductor's option
_DESCRIPTOR = "tensordesc<"  # how a TMA descriptor's type starts in a kernel's signature
# While one of our launches is being lowered, this holds all that decides which of its arguments the kernel writes.
KERNEL_VARIANT: contextvars.ContextVar[Hashable] = contextvars.ContextVar("kernel_variant", default=None)

Function = Callable[..., Any]
Group = Literal["kernels", "cache keys", "plain compiles", "disabled"]


class Patch(NamedTuple):
    group: Group
    owner: str  # a module, or `module:class`
    name: str
    replace: Function  # takes the original attribute and the arguments of `apply`, and returns the new attribute


_WAITING: list[Patch] = []
_LOCK = threading.RLock()


def _patch(group: Group, owner: str, name: str, needed: bool = True) -> Callable[[Function], Function]:
    def register(replace: Function) -> Function:
        if needed:
            _WAITING.append(Patch(group, owner, name, replace))
        return replace

    return register


def apply(group: Group, *arguments: object) -> None:
    """Install a group's patches, unless they are installed. One whose target this torch does not have is left out."""
    with _LOCK:
        for patch in [patch for patch in _WAITING if patch.group == group]:
            _WAITING.remove(patch)
            owner = pkgutil.resolve_name(patch.owner)
            if (original := getattr(owner, patch.name, None)) is not None or patch.group == "disabled":
                setattr(owner, patch.name, patch.replace(original, *arguments))


def _uses_our_ops(gm: fx.GraphModule) -> bool:
    return any("ops.fp8pass." in module.code for module in gm.modules() if isinstance(module, fx.GraphModule))


@_patch("cache keys", "torch._inductor.codecache:FxGraphHashDetails", "__init__")
def _key_on_our_source(init: Function, source_hash: str) -> Function:
    """All releases: add the hash of our source to the cache keys of the graphs that use our ops, and of no others.

    The keys of Inductor and AOTAutograd are both this object, pickled. It holds a custom op's name and arguments but
    not its body or lowering, so code that another version of fp8pass compiled would be served.
    """

    @functools.wraps(init)
    def with_hash(self: Any, gm: fx.GraphModule | None, *args: Any, **kwargs: Any) -> None:
        init(self, gm, *args, **kwargs)
        if gm is not None and _uses_our_ops(gm):
            self.fp8pass_source = source_hash

    return with_hash


@_patch("plain compiles", "torch._inductor.compile_fx", "post_grad_passes")
def _add_post_grad_pass(run_passes: Function, settings_for: Callable[[fx.GraphModule], dict[str, Any]]) -> Function:
    """All releases: run the post-grad passes of a graph that uses our ops under the settings that `settings_for` gives.

    Inductor has no hook for one graph. Its custom passes, and its single slot for each device, belong to the whole
    process: they enter every graph's cache key, and the last library to set one displaces the others.
    """
    from torch._inductor import config

    @functools.wraps(run_passes)
    def with_ours(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        with config.patch(settings_for(gm) if _uses_our_ops(gm) else {}):
            return run_passes(gm, *args, **kwargs)

    return with_ours


@_patch("kernels", "torch._higher_order_ops.triton_kernel_wrap", "identify_accessed_tensors")  # in torch 2.16
@_patch("kernels", "torch._higher_order_ops.triton_kernel_wrap", "identify_mutated_tensors")  # in torch 2.11
def _analyse_each_variant_once(analyse: Function) -> Function:
    """All releases: remember which arguments each of our kernels writes. Other kernels are analysed as before.

    Inductor compiles a kernel to Triton's IR at every launch in a graph to find that out, and has no hook to tell it.
    A block launches some forty of ours, which differ in a few ways only.
    """
    known: dict[Hashable, Any] = {}

    @functools.wraps(analyse)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        if (variant := KERNEL_VARIANT.get()) is None:
            return analyse(*args, **kwargs)
        if variant not in known:
            known[variant] = analyse(*args, **kwargs)
        return known[variant]

    return remembering


@_patch("kernels", "torch._inductor.runtime.triton_heuristics:CachingAutotuner", "_build_fast_launcher")
def _keep_descriptors_from_the_fast_launcher(build: Function) -> Function:
    """torch 2.16, and any release with a fast launcher: keep a kernel that takes TMA descriptors on the static one.

    From its second launch on, a kernel goes to the fast launcher, which cannot expand a descriptor into the driver's
    arguments and raises. https://github.com/pytorch/pytorch/pull/188822 exempts only the kernels that Inductor
    writes, and not user-defined ones such as ours.
    """

    @functools.wraps(build)
    def declining(self: Any, launcher: Function) -> Function | None:
        kinds = self.triton_meta.get("signature", {}).values()
        return None if any(str(kind).startswith(_DESCRIPTOR) for kind in kinds) else build(self, launcher)

    return declining


@_patch(
    "kernels",
    "torch._inductor.runtime.static_triton_launcher:StaticallyLaunchedTritonKernel",
    "extract_type",
    needed=torch_release() < (2, 16),
)
def _keep_descriptors_from_the_static_launcher(extract_type: Function) -> Function:
    """Before torch 2.16: give a kernel that takes TMA descriptors Triton's launcher, as the static one cannot run it.

    In torch 2.11 this method raises KeyError on such an argument, and its caller falls back only on
    NotImplementedError. https://github.com/pytorch/pytorch/pull/188822 adds the support.
    """

    @functools.wraps(extract_type)
    def declining(self: Any, kind: str) -> str:
        try:
            return extract_type(self, kind)
        except KeyError:
            if kind.startswith(_DESCRIPTOR):
                raise NotImplementedError("TMA descriptors") from None
            raise

    return declining


@_patch("kernels", "torch._inductor.compile_worker.subproc_pool:SubprocPool", "submit", torch_release() < (2, 16))
def _tell_compile_workers(submit: Function) -> Function:
    """Before torch 2.16: send the static launcher's option along with each of our kernels that goes to a worker.

    Without that launcher every kernel signature costs a C compile, and every launch is slower. The worker chooses
    the launcher, and `AsyncCompile.triton` in torch 2.11 leaves this option out of the settings that it sends. Workers
    lack the patch above, so kernels with descriptors go without it.
    """
    from torch._inductor import async_compile, config

    @functools.wraps(submit)
    def telling(self: Any, job: Function, *args: Any, **kwargs: Any) -> Any:
        match args if job is async_compile._worker_compile_triton else ():
            case (functools.partial(args=(str(name), str(source))), environment, dict(settings)):
                if name.startswith("fp8pass_") and _DESCRIPTOR not in source:
                    args = (args[0], environment, {STATIC_LAUNCH: getattr(config, STATIC_LAUNCH), **settings})
        return submit(self, job, *args, **kwargs)

    return telling


@_patch("kernels", "torch._inductor.async_compile:AsyncCompile", "wait", needed=torch_release() == (2, 11))
def _launch_directly(wait: Function) -> Function:
    """torch 2.11: let each generated module that holds one of our kernels skip Inductor's Python launchers.

    That release has no fast launcher. Every such module calls `async_compile.wait(globals())` as it loads, whether it
    is new or comes from a cache.
    """

    @functools.wraps(wait)
    def wait_and_shorten(self: Any, scope: dict[str, Any]) -> None:
        wait(self, scope)
        direct_launch.shorten(scope)

    return wait_and_shorten


@_patch("disabled", "torch.autograd.function:BackwardCFunction", "__init__")
def _mark_autograd_functions(_: Function) -> Function:
    """All releases: let the backward of an autograd Function know that its forward ran inside `disabled()`.

    A reentrant checkpoint, whether torch's or another library's, is such a Function. It restores autocast and the
    random state before it recomputes, and has no hook for any other state.
    """

    def init(node: object) -> None:
        thread_state.remember_flag(node)

    return init


@_patch("disabled", "torch.utils.checkpoint:_CheckpointFrame", "recompute_fn")
def _recompute_with_the_forwards_flag(_: None) -> property:
    """All releases: let a non-reentrant checkpoint recompute inside `disabled()` just if it began inside it.

    Only the checkpoint's caller can pass `context_fn`, which is torch's hook for this. The property also covers
    checkpoints that began before it was installed, when `disabled()` had never been entered.
    """

    def store(frame: object, recompute: Function) -> None:
        vars(frame)["recompute_fn"] = recompute
        thread_state.remember_flag(frame)

    def load(frame: object) -> Function:
        return thread_state.flag_set(thread_state.remembered_flag(frame))(vars(frame)["recompute_fn"])

    return property(load, store)
