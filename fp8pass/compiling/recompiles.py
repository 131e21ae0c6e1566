"""Notice a kind of block that Dynamo keeps compiling anew, such as one whose Python loops over chunks of its input.

Each version takes seconds, and such a block never has them all. From then on its calls use the versions that exist,
and otherwise run eagerly around compiled linears.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

_IN_A_ROW, _IN_ALL = 2, 12  # needless versions: for consecutive new shapes, and for any cause
_MOST_VERSIONS = 48  # of all modes together, which is safely below Dynamo's own limit


@dataclass
class _Mode:
    """What has happened in one mode, such as training, evaluation or decoding."""

    first_shape: tuple[int, ...]
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    varied: set[int] = field(default_factory=set)  # the dimensions that have had more than one size
    in_a_row: int = 0
    in_all: int = 0


class Recompiles:
    """Counts the needless versions of one kind of block.

    A version is needed for the first call, for a size that varies for the first time, and for a token count on the
    other side of a threshold.
    """

    def __init__(self) -> None:
        self._modes: dict[Hashable, _Mode] = {}
        self._versions = 0
        self._counted_call: object = None

    def has_stopped(self, mode: Hashable) -> bool:
        seen = self._modes.get(mode)
        stubborn = seen is not None and (seen.in_a_row >= _IN_A_ROW or seen.in_all >= _IN_ALL)
        return stubborn or self._versions >= _MOST_VERSIONS

    def record(self, mode: Hashable, shape: tuple[int, ...], compiled: bool, new_verdicts: bool, call: object) -> None:
        """Record one block's call. The blocks of one `call` of the model count once, since they may differ for good."""
        seen = self._modes.get(mode) or self._modes.setdefault(mode, _Mode(shape))
        self._versions += compiled
        if call is self._counted_call or self.has_stopped(mode) or not (compiled or shape not in seen.shapes):
            return
        varied = {dim for dim, sizes in enumerate(zip(shape, seen.first_shape, strict=True)) if sizes[0] != sizes[1]}
        needless = compiled and bool(seen.shapes) and varied <= seen.varied and not new_verdicts
        if shape not in seen.shapes:
            seen.in_a_row = seen.in_a_row + 1 if needless else 0
        seen.in_all += needless
        seen.varied |= varied
        seen.shapes.add(shape)
        self._counted_call = call
