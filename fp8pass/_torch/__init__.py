"""Every private torch API and version check. Each use is known to work on torch 2.11 and 2.16.

Dynamo and Inductor take seconds to import, so the functions here import them when called.
"""

from __future__ import annotations

import torch

OLDEST = (2, 11)


def require_supported_version() -> None:
    found = tuple(int(part) for part in str(torch.__version__).split(".")[:2])
    if found < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise RuntimeError(
            f"fp8pass needs torch {oldest} or newer, and found {torch.__version__}; run: pip install 'torch>={oldest}'"
        )
