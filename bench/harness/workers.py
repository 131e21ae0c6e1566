"""Runs a task in a process of its own, so that a crash or a hang costs only that task."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from bench.harness import sharing

LAST_LINES = 60  # of a crashed process's output, which are shown as its failure


class WorkerError(Exception):
    """The task raised, crashed or hung. The message holds its traceback."""


class Remote:
    """Stands in, inside the worker, for the object that serves it. Method calls run in the parent process."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: object) -> Any:
            self._connection.send((method, args))
            return self._connection.recv()

        return call


class Worker:
    """A fresh Python process. The `packages` folders come first on its module and library paths."""

    def __init__(self, packages: Sequence[Path] = (), caches: Path | None = None, compile_threads: int = 1) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="fp8pass-bench-", ignore_cleanup_errors=True)
        folder = Path(self._folder.name)
        # The working directory is searched first, so another checkout's benchmarks never replace these.
        (folder / "bench").symlink_to(Path(__file__).resolve().parents[1])
        self._log, caches = folder / "log", caches or folder
        libraries = [*map(str, packages), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [*map(str, packages), *sys.path])),
            "LD_LIBRARY_PATH": os.pathsep.join(libraries),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "1"),
        }
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self._log.open("w") as log:
            self.process = psutil.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno())],
                cwd=folder,
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def run(self, task: Callable[[Any], object], server: object, timeout: float, clock: Callable[[], float]) -> None:
        """Runs `task` on a `Remote` for `server`. A task that is silent for `timeout` seconds of `clock` is hung."""
        try:
            self._connection.send_bytes(pickle.dumps(task))  # `send` would try to share its tensors' memory.
            while True:
                deadline = clock() + timeout
                while not self._connection.poll(1):
                    if clock() > deadline:
                        self.process.send_signal(signal.SIGABRT)  # faulthandler then prints every thread's stack
                        self._connection.poll(2)
                        raise WorkerError(f"silent for {timeout:g} s\n{self._last_lines()}")
                    if self.process.poll() is not None:  # its children may still hold the pipe open
                        raise EOFError
                method, args = self._connection.recv()
                if method is None:
                    break
                self._connection.send(getattr(server, method)(*args))
        except (EOFError, OSError):
            raise WorkerError(f"the process crashed\n{self._last_lines()}") from None
        if args is not None:
            raise WorkerError(args)

    def _last_lines(self) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-LAST_LINES:])

    def close(self) -> str:
        """Ends the process and its children, waits until its memory is free, and returns all that it printed."""
        for process in sharing.families([self.process]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        output = self._log.read_text(errors="replace") if self._log.exists() else ""
        self._folder.cleanup()
        return output


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    try:
        connection.recv()(Remote(connection))
        connection.send((None, None))
    except Exception:
        connection.send((None, traceback.format_exc()))
    with suppress(EOFError):
        connection.recv()  # The parent ends this process and its children together.


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
