"""The memory that a launch can reach: the tensors that it was given.

Each tensor is put at an address far from all others, so an address tells which tensor it was
computed from. Every access indexes a NumPy array, and so no kernel can corrupt the process.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from gradharness.backends.torch import sim
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Array

Update = Callable[..., HostArray]  # an atomic's new values, from the old ones and its operands

_SPACING = 52  # bits between the addresses of two tensors
_PATIENCE = 2000  # equal reads in a row, after which a program must be waiting for another


class Buffer:
    """A storage. One on a real GPU is copied, and copied back if the kernel writes to it."""

    def __init__(self, tensor: Array | None) -> None:
        self.arguments: list[Argument] = []
        self.written, self._original = False, None
        if tensor is None or not (storage := tensor.untyped_storage()).nbytes():
            self.bytes: HostArray = np.empty(0, np.uint8)
        elif tensor.is_cpu or sim.is_simulated(tensor.device):
            memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
            self.bytes = np.frombuffer(memory, np.uint8)
        else:
            self._original = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self.bytes = self._original.cpu().numpy()

    def elements(self, dtype: np.dtype[Any]) -> HostArray:
        return self.bytes[: len(self.bytes) - len(self.bytes) % dtype.itemsize].view(dtype)

    def copy_back(self) -> None:
        if self.written and self._original is not None:
            self._original.copy_(torch.from_numpy(self.bytes))


@dataclass(eq=False)
class Argument:
    name: str
    tensor: Array
    buffer: Buffer
    base: int  # the address of the buffer

    @functools.cached_property
    def start(self) -> int:
        """The first byte of the tensor in its buffer."""
        return int(self.tensor.storage_offset() * self.tensor.element_size())

    def within(self, elements: HostArray) -> HostArray:
        """View the tensor's part of an array with one item for each element of the buffer."""
        tensor = self.tensor
        strides = [stride * elements.itemsize for stride in tensor.stride()]
        first = elements[tensor.storage_offset() :]
        return np.lib.stride_tricks.as_strided(first, tuple(tensor.shape), strides)


@dataclass(slots=True)
class Access:
    """The lanes of a load or a store that point at one tensor."""

    argument: Argument
    elements: HostArray  # all of its buffer, in the dtype of the access
    index: HostArray  # into `elements`
    lanes: HostArray | slice


@dataclass(eq=False)
class Memory:
    """Outside a buffer, a load gives NaN or -1 and a store is dropped."""

    missing_byte: ClassVar[int] = 0xFF
    program: tuple[int, ...] = ()  # the one that is running
    arguments: list[Argument] = field(default_factory=list)
    _buffers: dict[int, Buffer] = field(default_factory=dict)
    _last_read: bytes = b""
    _equal_reads: int = 0

    def add(self, name: str, tensor: Array) -> int:
        """Make a tensor reachable, and return its address."""
        buffer = self.buffer_of(tensor)
        argument = Argument(name, tensor, buffer, (len(self.arguments) + 1) << _SPACING)
        self.arguments.append(argument)
        buffer.arguments.append(argument)
        return argument.base + argument.start

    def buffer_of(self, tensor: Array) -> Buffer:
        storage = tensor.untyped_storage().data_ptr()
        return self._buffers.get(storage) or self._buffers.setdefault(storage, Buffer(tensor))

    def along(self, size: int) -> Iterable[int]:
        """Return the programs to run along an axis of the grid."""
        return range(size)

    def begin(self, program: tuple[int, ...]) -> None:
        self.program, self._equal_reads = program, 0

    def finish(self) -> None:
        for buffer in self._buffers.values():
            buffer.copy_back()

    def require_known(self, addresses: HostArray) -> None:
        numbers = _numbers(addresses)
        if not ((numbers >= 0) & (numbers < len(self.arguments))).all():
            raise Unsupported("the interpreter cannot follow a pointer that is given as an integer")

    def name_at(self, address: HostArray) -> str:
        return self.arguments[np.clip(_numbers(address), 0, len(self.arguments) - 1)].name

    def load(self, addresses: HostArray, dtype: np.dtype[Any]) -> HostArray:
        self._notice_waiting(addresses)
        values = self._missing(len(addresses), dtype)
        for access in self._accesses("loads from", addresses, dtype):
            values[access.lanes] = self.read(access)
        return values

    def store(self, addresses: HostArray, values: HostArray) -> None:
        for access in self._accesses("stores to", addresses, values.dtype):
            access.argument.buffer.written = True
            self.write(access, values[access.lanes])

    def update(
        self, addresses: HostArray, dtype: Any, update: Update, operands: Sequence[HostArray]
    ) -> HostArray:
        """Apply an atomic, lane after lane, and return what each lane found."""
        self._notice_waiting(addresses)
        found = self._missing(len(addresses), dtype)
        for access in self._accesses("has an atomic on", addresses, dtype):
            access.argument.buffer.written = True
            self.before_atomic(access)
            lanes, index = np.arange(len(addresses))[access.lanes], access.index
            while len(index):
                targets, first = np.unique(index, return_index=True)
                found[lanes[first]] = old = access.elements[targets]
                access.elements[targets] = update(old, *(x[lanes[first]] for x in operands))
                lanes, index = np.delete(lanes, first), np.delete(index, first)
        return found

    # What the memory checks extend

    def read(self, access: Access) -> HostArray:
        return access.elements[access.index]

    def write(self, access: Access, values: HostArray) -> None:
        access.elements[access.index] = values

    def before_atomic(self, access: Access) -> None:
        return

    def check_bounds(self, verb: str, argument: Argument, offsets: HostArray, size: int) -> None:
        return

    def _accesses(self, verb: str, addresses: HostArray, dtype: np.dtype[Any]) -> Iterator[Access]:
        """Split the lanes by tensor, and leave out those that miss its buffer."""
        if not len(addresses):
            return
        addresses, size = addresses.view(np.int64), dtype.itemsize
        low, high = int(addresses.min()), int(addresses.max())
        if 0 <= (number := (low >> _SPACING) - 1) < len(self.arguments):  # the usual case
            argument = self.arguments[number]
            if high + size <= argument.base + len(argument.buffer.bytes):
                offsets = addresses - argument.base
                self.check_bounds(verb, argument, offsets, size)
                yield Access(
                    argument, argument.buffer.elements(dtype), offsets // size, slice(None)
                )
                return
        numbers = np.clip(_numbers(addresses), 0, len(self.arguments) - 1)
        for number in np.unique(numbers).tolist():
            argument, lanes = self.arguments[number], np.flatnonzero(numbers == number)
            offsets, elements = addresses[lanes] - argument.base, argument.buffer.elements(dtype)
            self.check_bounds(verb, argument, offsets, size)
            inside = (offsets >= 0) & (offsets < elements.nbytes)
            if inside.any():
                yield Access(argument, elements, offsets[inside] // size, lanes[inside])

    def _missing(self, count: int, dtype: np.dtype[Any]) -> HostArray:
        return np.full(count * dtype.itemsize, self.missing_byte, np.uint8).view(dtype)

    def _notice_waiting(self, addresses: HostArray) -> None:
        read = addresses.tobytes() if len(addresses) == 1 else b""
        self._equal_reads = self._equal_reads + 1 if read and read == self._last_read else 0
        self._last_read = read
        if self._equal_reads > _PATIENCE:
            raise Unsupported("a program waits for a later one, which the interpreter cannot do")


def _numbers(addresses: HostArray) -> HostArray:
    """Return the number of the tensor that is nearest to each address."""
    return ((addresses.astype(np.int64) + (1 << _SPACING - 1)) >> _SPACING) - 1
