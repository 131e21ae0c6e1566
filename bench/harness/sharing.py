"""Lets the commands that `bench.together` runs take turns at timing."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

# `bench.together` sets this variable to a folder that holds the lock, its commands' process ids and a log of pauses.
FOLDER = "FP8PASS_BENCH_TOGETHER"


def turn(folder: str) -> FileLock:
    return FileLock(Path(folder, "lock"))


def families(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """The processes that still run, and their descendants."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process, *process.children(recursive=True)]
    return found


def resume(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@contextmanager
def paused(processes: Iterable[psutil.Process]) -> Iterator[None]:
    """Suspends the processes and their descendants."""
    suspended = families(processes)
    try:
        for process in suspended:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        resume(suspended)


@contextmanager
def alone() -> Iterator[None]:
    """Pauses the other commands of `bench.together`, if that is what runs this one. It cannot be nested."""
    if FOLDER not in os.environ:
        yield
        return
    folder, me = os.environ[FOLDER], psutil.Process()
    with turn(folder):
        commands = set(map(int, Path(folder, "commands").read_text().split()))
        others = commands - {process.pid for process in (me, *me.parents())}
        start = time.monotonic()
        with paused(process for process in psutil.process_iter() if process.pid in others):
            yield
            with Path(folder, "pauses").open("a") as log:
                print(me.pid, time.monotonic() - start, file=log)


def paused_seconds() -> float:
    """How long the other commands have kept this one paused."""
    if FOLDER not in os.environ:
        return 0.0
    pauses = map(str.split, Path(os.environ[FOLDER], "pauses").read_text().splitlines())
    return sum(float(seconds) for pid, seconds in pauses if int(pid) != os.getpid())
