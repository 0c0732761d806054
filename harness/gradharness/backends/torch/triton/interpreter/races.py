"""Finding two programs of one launch that touch the same element in no defined order."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gradharness.backends.torch.triton.interpreter.memory import Access, Buffer
from gradharness.core.dtypes import HostArray
from gradharness.core.source_lines import Site

Kind: TypeAlias = Literal["loads", "stores", "has an atomic on"]

_CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "loads": ("stores", "has an atomic on"),
    "stores": ("stores", "has an atomic on", "loads"),
    "has an atomic on": ("stores", "loads"),
}


class Touch(NamedTuple):
    """One access by one program."""

    kind: Kind
    program: tuple[int, ...]
    site: Site | None
    epoch: int  # The stretch of a program between two of its locks or flags has one.


class Race(NamedTuple):
    earlier: Touch
    element: int  # in the buffer


@dataclass
class Races:
    """Programs run in turn, so an access need only be compared with those before it.

    An atomic on a single integer is taken for a lock or a flag: what a program did before it is
    ordered before what a later program does after it. Other atomics order nothing.
    """

    _touches: list[Touch] = field(default_factory=list)
    # For each element, a number in `_touches`, or -1: its first load, its last store and so on.
    _shadows: dict[tuple[Buffer, int, Kind], HostArray] = field(default_factory=dict)
    _epoch: int = 0
    _first_own: int = 0  # the first touch of the running program
    _ordered: int = 0  # the epochs known to be over, as bits
    _released: dict[tuple[Buffer, int], int] = field(default_factory=dict)

    def begin_program(self) -> None:
        self._epoch, self._first_own, self._ordered = self._epoch + 1, len(self._touches), 0

    def touch(
        self,
        kind: Kind,
        access: Access,
        program: tuple[int, ...],
        site: Site | None,
        changes: HostArray | None = None,
    ) -> Race | None:
        """Record an access, and return its race. `changes` are the lanes that alter their value."""
        buffer, size, index = access.argument.buffer, access.elements.itemsize, access.index
        if kind == "has an atomic on" and len(index) == 1 and access.elements.dtype.kind in "iu":
            self._synchronise(buffer, int(index[0]))
        race = None
        for other in _CONFLICTS[kind]:
            if (shadow := self._shadows.get((buffer, size, other))) is not None:
                race = race or self._unordered(shadow, index if changes is None else index[changes])
        if (shadow := self._shadows.get((buffer, size, kind))) is None:
            shadow = self._shadows[buffer, size, kind] = np.full(len(access.elements), -1, np.int32)
        shadow[index if kind == "stores" else index[shadow[index] < 0]] = len(self._touches)
        self._touches.append(Touch(kind, program, site, self._epoch))
        return race

    def stored(self, buffer: Buffer, size: int) -> HostArray | bool:
        """Return which elements of a buffer the launch has stored to."""
        shadow = self._shadows.get((buffer, size, "stores"))
        return False if shadow is None else shadow >= 0

    def _synchronise(self, buffer: Buffer, index: int) -> None:
        self._ordered |= self._released.get((buffer, index), 0) | 1 << self._epoch
        self._released[buffer, index] = self._ordered
        self._epoch += 1

    def _unordered(self, shadow: HostArray, index: HostArray) -> Race | None:
        touches = shadow[index]
        foreign = (touches >= 0) & (touches < self._first_own)
        for number in np.unique(touches[foreign]).tolist() if foreign.any() else ():
            if not self._ordered >> self._touches[number].epoch & 1:
                return Race(self._touches[number], int(index[touches == number][0]))
        return None
