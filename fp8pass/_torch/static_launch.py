"""Inductor's static launcher for our kernels, and the two repairs that it needs before torch 2.16.

Without it every kernel signature costs a C compile, and every launch goes through Triton's slower launcher.
"""

from __future__ import annotations

import functools
from typing import Any

from fp8pass._torch import torch_release

OPTION = "static_launch_user_defined_triton_kernels"
_DESCRIPTOR = "tensordesc<"  # how a TMA descriptor's type starts in a kernel's signature


@functools.cache
def repair() -> None:
    """Neither change touches a kernel that is not ours and that worked before."""
    if torch_release() < (2, 16):
        _decline_descriptors()
        _tell_compile_workers()


def _decline_descriptors() -> None:
    """Make a kernel that takes TMA descriptors use Triton's launcher, since the static one cannot run it.

    torch 2.11's `extract_type` raises KeyError on such an argument, and its caller falls back only on
    NotImplementedError.
    """
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedTritonKernel as Launcher

    extract_type = Launcher.extract_type

    def declining(self: Any, kind: str) -> str:
        try:
            return extract_type(self, kind)
        except KeyError:
            if kind.startswith(_DESCRIPTOR):
                raise NotImplementedError("TMA descriptors") from None
            raise

    Launcher.extract_type = declining


def _tell_compile_workers() -> None:
    """Send the option along with each of our kernels that goes to a compile worker.

    The worker chooses the launcher, and torch 2.11's `AsyncCompile.triton` leaves this option out of the settings that
    it sends. So the option would count only until the pool has started. Workers lack the repair for descriptors.
    """
    from torch._inductor import async_compile, config
    from torch._inductor.compile_worker.subproc_pool import SubprocPool

    submit, compile_kernel = SubprocPool.submit, async_compile._worker_compile_triton

    @functools.wraps(submit)
    def telling(self: Any, job: Any, *args: Any, **kwargs: Any) -> Any:
        match args if job is compile_kernel else ():
            case (functools.partial(args=(str(name), str(source))), environment, dict(settings)):
                if name.startswith("fp8pass_") and _DESCRIPTOR not in source:
                    args = (args[0], environment, {OPTION: getattr(config, OPTION), **settings})
        return submit(self, job, *args, **kwargs)

    SubprocPool.submit = telling
