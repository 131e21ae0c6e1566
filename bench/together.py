"""Runs benchmarks and tests at once, so that their compiles overlap. While one times something, the others pause.

    python -m bench.together "bench.jobs sft-1b" "bench.head" "pytest -m gpu tests/kernels"

The commands share the GPU's memory, so choose ones that fit together.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import psutil

from bench.harness import sharing


def _list_running(commands: Sequence[psutil.Popen], folder: str) -> None:
    Path(folder, "commands").write_text(" ".join(str(command.pid) for command in commands if command.is_running()))


def run(commands: Sequence[str], folder: str) -> list[str]:
    """Prints each command's output once it has ended, and returns the commands that failed."""
    Path(folder, "pauses").touch()
    environment = {**os.environ, sharing.FOLDER: folder}
    logs = [Path(folder, f"{index}.log") for index in range(len(commands))]
    started, failed = [], []
    with ThreadPoolExecutor(len(commands)) as pool:
        try:
            with sharing.turn(folder):  # nobody may start timing while a command is still to start
                for command, log in zip(commands, logs, strict=True):
                    with log.open("w") as file:
                        words = [sys.executable, "-u", "-m", *shlex.split(command)]
                        started.append(psutil.Popen(words, env=environment, stdout=file, stderr=subprocess.STDOUT))
                _list_running(started, folder)
            waits = {pool.submit(process.wait): index for index, process in enumerate(started)}
            for wait in as_completed(waits):
                with sharing.turn(folder):  # a command that is killed in its turn leaves the others paused
                    sharing.resume(sharing.families(started))
                    _list_running(started, folder)
                command, status = commands[waits[wait]], int(wait.result())
                print(f"== {command} (exit status {status})\n{logs[waits[wait]].read_text()}", flush=True)
                if status:
                    failed.append(command)
        finally:
            for process in sharing.families(started):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    return failed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.together", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commands", nargs="+", metavar="COMMAND", help="what would follow `python -m`, in quotes")
    with tempfile.TemporaryDirectory(prefix="fp8pass-bench-") as folder:
        failed = run(parser.parse_args(argv).commands, folder)
    for command in failed:
        print(f"failed: {command}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
