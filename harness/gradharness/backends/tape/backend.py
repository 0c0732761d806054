"""The backend protocol on top of the tape. The NumPy and CuPy backends derive from this."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gradharness.backends.protocol import (
    Arrays,
    Backend,
    Canary,
    Cotangents,
    FlatFunction,
    FlatRule,
    Pullback,
)
from gradharness.backends.tape import transforms
from gradharness.backends.tape.events import MIXED_DEVICES
from gradharness.backends.tape.interop import shared_namespaces
from gradharness.backends.tape.libraries import HOST, LIBRARY_OF, LazyDict, Library
from gradharness.backends.tape.namespace import namespace_of, wrapping_new_arrays, xp
from gradharness.backends.tape.operations import Operation, counting, current_site
from gradharness.backends.tape.primitives import primitive
from gradharness.backends.tape.tracer import Tracer, constant, is_inexact, plain
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf, nearest_layout
from gradharness.core.names import GuardName, Layout, Phase, Place
from gradharness.core.results import ArrayInfo
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array
from gradharness.hooking.recorder import quiet, report_rule_site

# CuPy's error messages, which the simulated device repeats.
_MIXED_DEVICES_ERROR = re.compile(
    r"Unsupported type <class '(numpy\.ndarray|list|tuple)'>"
    r"|incorrect type \(expected cupy.*, got numpy\.ndarray"
    r"|numpy\.ndarray cannot be used for fill"
    r"|Multiple namespaces for array inputs"
    f"|{MIXED_DEVICES}"
)
_IMPLICIT_READ_ERROR = "Implicit conversion to a NumPy array is not allowed"


@dataclass(frozen=True)
class TapeTreeAdapter:
    """Recognises the arrays of some libraries, traced or not."""

    libraries: tuple[Library, ...]

    def is_array(self, value: Any) -> bool:
        if isinstance(value, Tracer):
            value = value.state.value
        return LIBRARY_OF[type(value)] in self.libraries and value.dtype.kind in "biufc"

    def open(self, value: object) -> None:
        return None


class _CountedArray(np.ndarray[Any, Any]):
    """A host array whose indexing and arithmetic are counted, since ndarray cannot be patched."""

    def __getitem__(self, key: Any) -> Any:
        with Operation("indexing"):
            return super().__getitem__(key)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        with Operation("arithmetic"):
            return array[()] if return_scalar else array.view(_CountedArray)


class TapeBackend(Backend):
    inspected_as = "tape"

    def __init__(self, library: Library) -> None:
        self._library, self._adapter = library, TapeTreeAdapter((library, HOST))
        self.xp, self.accelerator = namespace_of(library), library.device

    def is_array(self, value: object) -> bool:
        return self._adapter.is_array(value)

    def describe(self, array: Array) -> ArrayInfo:
        return ArrayInfo(array.shape, _DTYPE_NAME[array.dtype], LIBRARY_OF[type(plain(array))].name)

    def layout_of(self, array: Array) -> Layout:
        return nearest_layout(array.shape, [s // array.itemsize for s in array.strides])

    def put(self, leaf: Leaf) -> Array:
        if leaf.dtype == "bfloat16":
            raise Unsupported(f"{self.name} has no bfloat16")
        functions = (HOST if leaf.place == "host" else self._library).functions
        if leaf.layout == "contiguous":
            return functions["array"](leaf.value, order="C")
        buffer, strides = leaf.memory()
        return functions["lib.stride_tricks.as_strided"](
            functions["asarray"](buffer), leaf.value.shape, [s * buffer.itemsize for s in strides]
        )

    def fetch(self, array: Array) -> HostArray:
        with quiet():
            return np.array(xp.asnumpy(plain(array)), order="C")

    def move(self, array: Array, place: Place) -> Array:
        device = "cpu" if place == "host" else self.accelerator
        return array if array.device == device else _move(array, device)

    def device_of(self, array: Array) -> Any:
        return array.device

    def vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        return transforms.vjp(f, primals)

    def jvp(self, f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
        return transforms.jvp(f, primals, tangents)

    def custom_vjp(self, forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
        return transforms.custom_vjp(forward, backward, inputs)

    def vmap(self, f: FlatFunction) -> FlatFunction:
        raise Unsupported(f"{self.name} has no vmap")

    def compile(self, f: FlatFunction) -> FlatFunction:
        raise Unsupported(f"{self.name} has no compiler")

    def count_operations(self, f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
        def counted(array: Array) -> Array:
            return array.view(_CountedArray) if type(array) is np.ndarray else array

        with counting() as counts:
            outputs, pullback = self.vjp(f, [counted(primal) for primal in primals])
            pullback([counted(xp.ones_like(y)) if is_inexact(y) else None for y in outputs])
        return counts

    def evaluating(self, seed: int, *, wide: bool) -> AbstractContextManager[None]:
        return nullcontext()  # The harness seeds NumPy for every backend.

    def canaries(self) -> Iterator[Canary]:
        from array_api_compat import array_namespace, is_lazy_array

        empty = self.put(Leaf("x", np.zeros(0, np.float32), "float32"))  # It needs no kernel.

        def rule(cotangents: Arrays, _: Arrays) -> Cotangents:
            report_rule_site(Site(__file__, 0))
            return cotangents

        def run_rule() -> None:
            self.vjp(lambda arrays: self.custom_vjp(list, rule, arrays), [empty])[1]([empty])

        def negate(arrays: Arrays) -> Arrays:
            operator.neg(plain(*arrays))  # not through xp, which counts without any hook
            return []

        def finds_namespace() -> bool:
            with wrapping_new_arrays(constant), shared_namespaces:
                return array_namespace(np.zeros(0)) is xp and not is_lazy_array(Tracer(None))

        yield Canary("hand-written rules", run_rule, lambda recorder: bool(recorder.rule_sites))
        yield canary_that_holds("operation counts", lambda: self.count_operations(negate, [empty]))
        yield canary_that_holds("array_api_compat", finds_namespace)

    def synchronize(self, arrays: Cotangents = ()) -> None:
        pass

    def responsible(self) -> tuple[Site | None, Phase | None]:
        return current_site(), None

    def classify(self, error: BaseException) -> Literal["device", "host_read"] | None:
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        if _MIXED_DEVICES_ERROR.search(text):
            return "device"
        return "host_read" if _IMPLICIT_READ_ERROR in text else None


def canary_that_reports(hooks: str, check: GuardName, trip: Callable[[], object]) -> Canary:
    """Return a canary that fires if `trip` gives an event of the guard `check`."""
    return Canary(hooks, trip, lambda recorder: any(e.check == check for e in recorder.events))


def canary_that_holds(hooks: str, test: Callable[[], object]) -> Canary:
    """Return a canary for hooks that give no event. It fires if `test` returns a true value."""
    results: list[object] = []
    return Canary(hooks, lambda: results.append(test()), lambda _: bool(results[-1]))


def _copy_to(array: Array, device: Any) -> Array:
    with quiet():
        return xp.asarray(array, device=device)


_move: Any = primitive(_copy_to, lambda g, y, x, device: _move(g, x.device))
_DTYPE_NAME = LazyDict(str)  # `str(dtype)` takes microseconds
