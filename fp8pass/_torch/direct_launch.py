"""Launch the kernels of Inductor's wrapper with fewer Python calls, on torch 2.11.

There every launch runs `CachingAutotuner.run`, which checks a dozen settings and installs an allocator, and then two
more Python launchers. That takes as long as the launch itself, and a converted block launches twice as many kernels as
a plain one. torch 2.16 has a fast path of its own. The releases in between are left as they are.
"""

from __future__ import annotations

import logging
import types
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

_log = logging.getLogger("fp8pass")


def _runner(kernel: Any) -> Callable[..., None]:
    """Return what `StaticallyLaunchedCudaKernel.run` does, with all that is the same at each launch written out.

    Pointers are passed as numbers. For a tensor the launcher would ask the driver whether it is on the GPU, as it did
    at the first launch.
    """
    names = [f"a{index}" for index in range(len(kernel.arg_tys))]
    values = [f"{name}.data_ptr()" if kind == "O" else name for name, kind in zip(names, kernel.arg_tys, strict=True)]
    scratch = kernel.has_global_scratch + kernel.has_profile_scratch  # parameters that a static kernel never uses
    fixed = f"{kernel.num_warps}, {kernel.shared}, {kernel.arg_tys + 'O' * scratch!r}"
    arguments = "".join(f"{value}, " for value in [*values, *["None"] * scratch])
    source = f"lambda x, y, z, stream, {', '.join(names)}: launch(function, x, y, z, {fixed}, ({arguments}), stream)"
    return eval(source, {"launch": kernel.C_impl._launch_kernel, "function": kernel.function})


def _chosen_launcher(autotuner: Any) -> Callable[..., None] | None:
    """Return `launcher(*args, stream)` for a kernel that has run, or None if `run` does more for it than launch."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    if type(autotuner) is not CachingAutotuner or autotuner.triton_interpret or len(autotuner.launchers) != 1:
        return None
    (launcher,) = autotuner.launchers
    if launcher.store_cubin or autotuner.dump_launch_params or autotuner.dump_launch_tensors:
        return None
    if not getattr(launcher, "_is_static", False):  # Triton's own launcher may need the allocator
        return None if launcher.global_scratch or launcher.profile_scratch else launcher
    scope = launcher.__globals__  # the launcher computes the grid, drops constants and calls `runner`
    return types.FunctionType(launcher.__code__, {**scope, "runner": _runner(scope["runner"].__self__)})


def _shortcut(kernel: Any, count: int) -> Callable[..., None] | None:
    from torch._inductor.codegen.multi_kernel import MultiKernelCall

    if type(kernel) is not MultiKernelCall:
        return _chosen_launcher(kernel)
    takes_every_argument = kernel.arg_index[kernel.picked_kernel] == [slice(0, count)]
    return _chosen_launcher(kernel.kernels[kernel.picked_kernel]) if takes_every_argument else None


class DirectKernel:
    """Stands for a kernel in a generated module. Its first run tunes as usual, and later ones skip the tuner.

    Under the profiler or a debug mode they use Inductor's launcher, which records them. The kernel itself is not
    changed, since other graphs share it and the caches pickle it.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.run = kernel, self._first_run

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("kernel"), name)

    def _first_run(self, *args: Any, **options: Any) -> None:
        from torch._inductor.runtime.triton_heuristics import get_active_debug_mode

        usual = self.run = self.kernel.run
        try:
            usual(*args, **options)
        except BaseException:  # out of memory, say
            self.run = self._first_run
            raise
        try:
            launcher = _shortcut(self.kernel, len(args)) if options.keys() == {"stream"} else None
        except Exception as error:
            _log.debug("a kernel keeps Inductor's launcher: %r", error)
            return
        if launcher is None:
            return

        def run(*args: Any, stream: int) -> None:
            if profiler._is_profiler_enabled or get_active_debug_mode():
                usual(*args, stream=stream)
            else:
                launcher(*args, stream)

        self.run = run  # type: ignore[assignment]


def shorten(scope: dict[str, Any]) -> None:
    """If a generated module's globals hold one of our kernels, make all of its kernels launch directly."""
    from torch._inductor.codegen.multi_kernel import MultiKernelCall
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    kernels = {name: value for name, value in scope.items() if type(value) in (CachingAutotuner, MultiKernelCall)}
    if any(name.startswith("fp8pass_") for name in kernels):
        scope.update({name: DirectKernel(kernel) for name, kernel in kernels.items()})
