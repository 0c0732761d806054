"""A launch under the `overflow` check: a sample of its work, with each integer also kept exact.

Offsets are largest in the last programs and in the last turns of a loop, so only the ends run. A
wrap counts only if it reaches an address that is used: hashes and random numbers wrap on purpose.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from gradharness.backends.torch.outline import Hollow
from gradharness.backends.torch.triton._private import Handle
from gradharness.backends.torch.triton.interpreter.builder import Builder
from gradharness.backends.torch.triton.interpreter.checked_memory import Reporter
from gradharness.backends.torch.triton.interpreter.language import Language
from gradharness.backends.torch.triton.interpreter.memory import Buffer, Memory
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.source_lines import Site, user_site
from gradharness.core.trees import Array

_TURNS_AT_EACH_END = 3
_LONGEST_WHILE = 2000
_WRAPPING = ("add", "sub", "mul", "shl", "int_cast")
_CARRYING = (
    *("sdiv", "udiv", "srem", "urem", "minsi", "maxsi", "select", "addptr"),
    *("splat", "broadcast", "expand_dims", "reshape", "trans"),
)


class _Wrap(NamedTuple):
    exact: Any  # the handle that unbounded integers would have given
    site: Site | None
    example: str


class SampledMemory(Memory):
    """A tensor that has no values reads as zeros."""

    missing_byte = 0

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self.reporter = reporter

    def along(self, size: int) -> Iterable[int]:
        return sorted({0, size // 2, size - 1}) if size else ()

    def buffer_of(self, tensor: Array) -> Buffer:
        return Buffer(None) if isinstance(tensor, Hollow) else super().buffer_of(tensor)


def _exact(value: Any) -> Any:
    if not isinstance(value, Handle):
        return value
    if wrap := value.attr.get("wrap"):
        return wrap.exact
    return Handle(value.data.astype(np.int64), tl.int64) if _is_32_bit(value) else value


def _is_32_bit(handle: Any) -> bool:
    return bool(handle.data.dtype in (np.int32, np.uint32))


def _kept_exact(name: str) -> Callable[..., Any]:
    operation = getattr(Builder, f"create_{name}")

    def run(builder: Builder, *args: Any) -> Any:
        result = operation(builder, *args)
        wraps = (arg.attr.get("wrap") for arg in args if isinstance(arg, Handle))
        earlier = next(filter(None, wraps), None)
        if not (earlier or (name in _WRAPPING and _is_32_bit(result))):
            return result
        if name == "int_cast":
            exact = Handle(_exact(args[0]).data.astype(np.int64), tl.int64)
        else:
            exact = operation(builder, *map(_exact, args))
        if (differs := exact.data != result.data).any():
            right, wrong = exact.data[differs][0], result.data[differs][0]
            example = f"{right} wraps to {wrong} in {result.dtype}"
            wrap = earlier or _Wrap(exact, user_site(), example)
            result.attr["wrap"] = wrap._replace(exact=exact)
        return result

    return run


class ExactBuilder(Builder):
    memory: SampledMemory

    def _lanes(self, pointer: Any, mask: Any) -> HostArray:
        lanes = super()._lanes(pointer, mask)
        if wrap := pointer.attr.get("wrap"):
            used = pointer.data[lanes]
            error = (used - wrap.exact.data[lanes]).view(np.int64)
            if (wrong := abs(error) >= 2**31).any():
                memory = self.memory
                message = f"computes an offset into {memory.name_at(used[wrong][0])} in which"
                memory.reporter.fault("", f"{message} {wrap.example}", memory.program, wrap.site)
        return lanes

    def create_make_block_ptr(self, base: Any, *rest: Any) -> Any:
        self._lanes(base, None)
        return super().create_make_block_ptr(base, *rest)

    def create_make_tensor_descriptor(self, base: Any, *rest: Any) -> Any:
        self._lanes(base, None)
        return super().create_make_tensor_descriptor(base, *rest)


for _name in (*_WRAPPING, *_CARRYING):
    setattr(ExactBuilder, f"create_{_name}", _kept_exact(_name))


class _Loop:
    """The first and the last turns of a loop."""

    def __init__(self, turns: range, counter: Callable[[Iterable[int]], Iterator[Any]]) -> None:
        self._turns, self._counter = turns, counter
        self.skipped = 0  # just before this turn
        self.history: dict[str, list[Any]] = {}  # of each variable, as the first turns began

    def __iter__(self) -> Iterator[Any]:
        yield from self._counter(self._turns[:_TURNS_AT_EACH_END])
        rest = self._turns[_TURNS_AT_EACH_END:]
        self.skipped = max(len(rest) - _TURNS_AT_EACH_END, 0)
        for value in self._counter(rest[self.skipped :]):
            yield value
            self.skipped = 0


class SampledLanguage(Language):
    skips_iterations = True
    _turns = 0

    def counter(self, values: Iterable[int], dtype: Any) -> Any:
        assert isinstance(values, range)
        return _Loop(values, functools.partial(super().counter, dtype=dtype))

    def carried(self, loop: object, name: str, value: Any) -> Any:
        """Advance an integer over the turns that were skipped, if each turn adds the same to it."""
        if not (isinstance(loop, _Loop) and isinstance(value, tl.tensor) and value.dtype.is_int()):
            return value
        history = loop.history.setdefault(name, [])
        history.append(_exact(value.handle).data.astype(np.int64))
        if not loop.skipped or len(history) <= _TURNS_AT_EACH_END:
            return value
        steps = np.diff(history, axis=0)
        if not (steps == steps[0]).all():
            return value
        exact = Handle(history[-1] + loop.skipped * steps[0], tl.int64)
        return tl.tensor(self.builder.create_int_cast(exact, value.dtype, True), value.type)

    def repeats(self, condition: Any) -> bool:
        repeats = super().repeats(condition)
        self._turns = self._turns + 1 if repeats else 0
        if self._turns > _LONGEST_WHILE:
            self._turns = 0
            raise Unsupported("a `while` loop in a kernel runs too long at this size")
        return repeats
