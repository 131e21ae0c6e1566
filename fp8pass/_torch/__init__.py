"""Every private torch API and version check.

Each use is tested on torch 2.11 and 2.16, and tests/cuda does so for the code that only a GPU runs. Dynamo and Inductor
take seconds to import, so the functions here import them when called.
"""

from __future__ import annotations

import torch

OLDEST, NEWEST_TESTED = (2, 11), (2, 16)
# Every launch of our kernels passes these. Their speed and rounding rest on fused multiply-adds, and Triton 3.9 warns
# that it will stop forming those by default.
TRITON_OPTIONS = {"enable_fp_fusion": True}


def torch_release() -> tuple[int, ...]:
    """Return the major and minor version of torch."""
    return tuple(int(part) for part in str(torch.__version__).split(".")[:2])


def require_supported_version() -> None:
    if torch_release() < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise RuntimeError(
            f"fp8pass needs torch {oldest} or newer, and found {torch.__version__}; run: pip install 'torch>={oldest}'"
        )


def untested_version() -> str | None:
    """Return a warning's text if this torch is newer than any that the private APIs were tested on."""
    if torch_release() <= NEWEST_TESTED:
        return None
    newest = ".".join(map(str, NEWEST_TESTED))
    return (
        f"this release is tested up to torch {newest}, and found {torch.__version__}. It relies on the compiler's "
        f"private APIs, so check the report, upgrade fp8pass, or install 'torch=={newest}.*'"
    )
