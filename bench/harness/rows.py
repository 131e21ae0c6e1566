"""Results as JSON lines: one row per measurement, with the environment it was taken in."""

import argparse
import datetime
import json
import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "bench" / "results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=RESULTS, metavar="DIR", help="default: bench/results")
    parser.add_argument("--commit", help="the commit to record, for a copy whose git history does not say")


def environment(commit: str | None = None) -> Row:
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none (CPU)",
        "commit": commit or _git_commit() or "unknown",
        "date": datetime.date.today().isoformat(),
        "torch": str(torch.__version__),
        "triton": installed_version("triton"),
    }


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    if not (ROOT / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def write_rows(path: Path | str, rows: Iterable[Row], mode: str = "w") -> list[Row]:
    """Writes the rows and returns them. Each is flushed as it arrives, so pass a generator for a long run."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    written = []
    with open(path, mode) as file:
        for row in rows:
            print(json.dumps(row), file=file, flush=True)
            written.append(row)
    return written


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def succeeded(rows: Iterable[Row]) -> list[Row]:
    """The rows that hold a measurement. The others hold a traceback under "failure"."""
    return [row for row in rows if "failure" not in row]
