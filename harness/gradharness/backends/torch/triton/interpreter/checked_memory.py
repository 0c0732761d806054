"""A launch's memory under the `memory` check: bounds, races, and memory that nobody wrote."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gradharness.backends.torch.hooks.origins import current_phase
from gradharness.backends.torch.triton.interpreter.memory import Access, Argument, Buffer, Memory
from gradharness.backends.torch.triton.interpreter.races import Kind, Races
from gradharness.core.dtypes import HostArray
from gradharness.core.findings import finding
from gradharness.core.names import CheckName
from gradharness.core.results import Finding
from gradharness.core.source_lines import Site, user_site
from gradharness.hooking.allocations import is_poison
from gradharness.hooking.launches import Launches, Unwritten
from gradharness.hooking.recorder import Recorder

_FILLER = 1  # a valid index, and unlike the zero that a sum would ignore


@dataclass(frozen=True)
class Reporter:
    """Tells the check that asked for a launch, and any guard around it, of the launch's faults."""

    check: CheckName
    kernel: str
    request: Launches
    recorders: Sequence[Recorder]

    def fault(self, kind: str, message: str, program: tuple[int, ...], site: Site | None) -> None:
        if (kind, site) not in self.request.faults:
            found = self.request.faults[kind, site] = self.finding(message, program, site)
            for recorder in self.recorders:
                recorder.rule_reports.append(found)

    def finding(self, message: str, program: tuple[int, ...] | None, site: Site | None) -> Finding:
        who = "no program" if program is None else f"program {_id(program)}"
        phase = current_phase() or "forward"
        return finding(self.check, phase, f"{who} of {self.kernel} {message}", site)


class CheckedMemory(Memory):
    def __init__(self, reporter: Reporter, site: Site) -> None:
        super().__init__()
        self._reporter, self._request, self._site = reporter, reporter.request, site
        self._races = Races()
        self._last_store: dict[Argument, Site | None] = {}
        self._given = functools.cache(_given_bytes)
        self._span = functools.cache(_dense_span)

    def begin(self, program: tuple[int, ...]) -> None:
        super().begin(program)
        self._races.begin_program()

    def check_bounds(self, verb: str, argument: Argument, offsets: HostArray, size: int) -> None:
        start, end = self._span(argument)
        if start <= offsets.min() and offsets.max() + size <= end:
            return
        given = self._given(argument.buffer)
        first, last = (np.clip(x, -1, len(given) - 1) for x in (offsets, offsets + size - 1))
        if (outside := ~(given[first] & given[last])).any():
            tensor, offset = argument.tensor, (offsets[outside][0] - argument.start) // size
            layout = f"shape {list(tensor.shape)} and strides {list(tensor.stride())}"
            message = f"{verb} {argument.name} + {offset}, outside that tensor, which has {layout}"
            self._fault("bounds", argument, message)

    def read(self, access: Access) -> HostArray:
        self._touch("loads", access)
        return self._filled(access)

    def write(self, access: Access, values: HostArray) -> None:
        stored, new = _bits(access.elements), _bits(values)
        changes = stored[access.index] != new  # Programs that agree on a value do no harm.
        self._last_store[access.argument] = self._touch("stores", access, changes)
        super().write(access, values)
        if (lost := stored[access.index] != new).any():
            element = _element(access, access.index[lost][0])
            message = f"stores different values to {element} from several lanes, without an atomic"
            self._fault("lanes", access.argument, message)

    def before_atomic(self, access: Access) -> None:
        self._touch("has an atomic on", access)
        access.elements[access.index] = self._filled(access)

    def finish(self) -> None:
        for argument in self.arguments:
            self._notice_left_unwritten(argument)
        super().finish()

    def _touch(self, kind: Kind, access: Access, changes: HostArray | None = None) -> Site | None:
        site = user_site()
        if race := self._races.touch(kind, access, self.program, site, changes):
            other = race.earlier
            where = f" at {Path(other.site.file).name}:{other.site.line}" if other.site else ""
            message = (
                f"{kind} {_element(access, race.element)}, and program {_id(other.program)} "
                f"{other.kind} it{where}: a race, as nothing orders the two"
            )
            self._fault("race", access.argument, message)
        return site

    def _filled(self, access: Access) -> HostArray:
        """Read, and notice memory that nobody wrote. Put numbers in its place if that is asked."""
        values, name = super().read(access), access.argument.name
        if (unwritten := is_poison(values)).any():
            use = Unwritten(user_site(), name, reads=True)
            element = _element(access, access.index[unwritten][0])
            self._suspect(use, f"loads {element}, which nobody wrote", self.program)
            if use in self._request.fill:
                values[unwritten] = _FILLER
        return values

    def _notice_left_unwritten(self, argument: Argument) -> None:
        tensor, buffer = argument.tensor, argument.buffer
        if not (buffer.written and tensor.numel()):
            return
        size = tensor.element_size()
        elements = buffer.elements(np.dtype(f"u{size}"))
        left = is_poison(elements) & np.logical_not(self._races.stored(buffer, size))
        if (left := argument.within(left)).any():
            use = Unwritten(self._last_store.get(argument, self._site), argument.name, reads=False)
            first = np.argwhere(left)[0].tolist()
            message = f"writes {argument.name}{first}, one of {left.sum()} elements left unwritten"
            self._suspect(use, message, None)
            if use in self._request.fill:
                argument.within(elements)[left] = 0

    def _fault(self, kind: str, argument: Argument, message: str) -> None:
        self._reporter.fault(f"{kind} {argument.name}", message, self.program, user_site())

    def _suspect(self, use: Unwritten, message: str, program: tuple[int, ...] | None) -> None:
        if use not in self._request.unwritten:
            self._request.unwritten[use] = self._reporter.finding(message, program, use.site)


def _id(program: tuple[int, ...]) -> str:
    return str(program[0] if len(program) == 1 else program)


def _element(access: Access, index: int) -> str:
    return f"{access.argument.name} + {index - access.argument.start // access.elements.itemsize}"


def _bits(values: HostArray) -> HostArray:
    return values.view(f"u{values.itemsize}")


def _dense_span(argument: Argument) -> tuple[int, int]:
    """Return the bytes that a contiguous tensor fills; for any other, none."""
    tensor = argument.tensor
    return argument.start, argument.start + (tensor.nbytes if tensor.is_contiguous() else 0)


def _given_bytes(buffer: Buffer) -> HostArray:
    """Return which bytes belong to a tensor of the launch, and one more, which stands for none."""
    given = np.zeros(len(buffer.bytes) + 1, bool)
    for argument in buffer.arguments:
        size = argument.tensor.element_size()
        elements = given[: len(buffer.bytes) // size * size].view(f"V{size}")
        argument.within(elements)[...] = np.ones(size, bool).view(f"V{size}")[0]
    return given
