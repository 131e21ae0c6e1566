"""An object that lives in its own process, so that a crash or a hang costs only that object."""

import faulthandler
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

# Imported once, before the fork. None of them may start CUDA, which rules out torchao and transformers.
PRELOADED = ["torch", "torch._dynamo", "torch._inductor.compile_fx"]
GRACE_SECONDS = 10
EXIT_SECONDS = 2


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_threads(workers: int) -> int:
    """How many processes each of `workers` workers may use to compile kernels."""
    return max(1, min(4, cores() // workers))


class Worker:
    """Serves the methods of `factory()`. After a failure `failure` holds the traceback, and calls return None."""

    def __init__(
        self, name: str, factory: Callable[[], object], *, timeout: float, threads: int = 1, cold: bool = False
    ) -> None:
        self.name = name
        self.failure: str | None = None
        self._timeout = timeout
        self._busy = False
        self._folder = tempfile.TemporaryDirectory(prefix="fp8pass-bench-", ignore_cleanup_errors=True)
        self._crash_log = Path(self._folder.name) / "crash.log"
        # Inductor asks whether there is a GPU on import. Only this way of answering leaves CUDA usable after a fork.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._connection, theirs = context.Pipe()
        caches = Path(self._folder.name) if cold else None
        arguments = (theirs, factory, self._crash_log, timeout, threads, caches)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        self.process = psutil.Process(self._process.pid)
        theirs.close()

    def call(self, method: str, *args: object) -> Any:
        if self.failure is not None:
            return None
        self._busy = True
        try:
            self._connection.send((method, args))
            wait([self._connection, self._process.sentinel], self._timeout + GRACE_SECONDS)
            if not self._connection.poll():
                raise EOFError
            result, error = self._connection.recv()
            self._busy = False
        except (EOFError, OSError):
            self._process.join(EXIT_SECONDS)
            stacks = self._crash_log.read_text() if self._crash_log.exists() else ""
            result, error = None, f"crashed or hung, exit code {self._process.exitcode}\n{stacks}"
        if error is not None:
            self.failure = f"{self.name} failed in {method}: {error}"
            print(f"{self.name} failed in {method}; its traceback follows at the end", flush=True)
            self.close()
        return result

    def stop(self) -> None:
        """Starts to end the process. An idle one leaves by itself, and tidies up, when its pipe closes."""
        if self._busy:
            self._process.kill()
        else:
            self._connection.close()

    def close(self) -> None:
        """Ends the process, and returns once its memory is free."""
        self.stop()
        self._process.join(EXIT_SECONDS)
        self._process.kill()
        self._process.join(GRACE_SECONDS)
        self._folder.cleanup()


def _serve(
    connection: Connection,
    factory: Callable[[], object],
    crash_log: Path,
    timeout: float,
    threads: int,
    caches: Path | None,
) -> None:
    if caches is not None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(caches / "inductor")
        os.environ["TRITON_CACHE_DIR"] = str(caches / "triton")
    torch._inductor.config.compile_threads = threads
    torch.set_num_threads(1)
    with crash_log.open("w") as log:
        faulthandler.enable(log)
        subject, error = _attempt(factory)
        while True:
            try:
                method, args = connection.recv()
            except EOFError:
                return
            faulthandler.dump_traceback_later(timeout, exit=True, file=log)
            reply = (None, error) if error else _attempt(getattr(subject, method), *args)
            faulthandler.cancel_dump_traceback_later()
            connection.send(reply)


def _attempt(fn: Callable[..., object], *args: object) -> tuple[object, str | None]:
    try:
        return fn(*args), None
    except Exception:
        return None, traceback.format_exc()
