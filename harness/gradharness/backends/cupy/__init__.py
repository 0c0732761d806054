"""The CuPy backend: the tape on a real GPU, with NumPy's arrays as host arrays."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from operator import setitem

import cupy
import numpy as np

from gradharness.backends.cupy import hooks
from gradharness.backends.cupy.library import CUDA
from gradharness.backends.cupy.tracing import dispatching
from gradharness.backends.protocol import Arrays, Canary, Cotangents, FlatFunction, Pullback
from gradharness.backends.tape.backend import (
    TapeBackend,
    TapeTreeAdapter,
    canary_that_holds,
    canary_that_reports,
)
from gradharness.backends.tape.interop import shared_namespaces
from gradharness.backends.tape.tracer import Tracer
from gradharness.core.errors import Unavailable
from gradharness.core.names import Device
from gradharness.core.source_lines import Site

TREE_ADAPTER = TapeTreeAdapter((CUDA,))


class CupyBackend(TapeBackend):
    name = "cupy"
    device = "cuda"

    def vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        with dispatching:
            return super().vjp(f, primals)

    def jvp(self, f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
        with dispatching:
            return super().jvp(f, primals, tangents)

    def count_operations(self, f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
        with hooks.counted():
            return super().count_operations(f, primals)

    @contextmanager
    def evaluating(self, seed: int, *, wide: bool) -> Iterator[None]:
        outer = cupy.random.get_random_state()
        cupy.random.set_random_state(cupy.random.RandomState(seed % 2**64))
        try:
            yield
        finally:
            cupy.random.set_random_state(outer)

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with hooks.watched(), shared_namespaces:
            yield

    def canaries(self) -> Iterator[Canary]:
        # Arming has already tripped the hooks on `get`, uploads and indexing. Nothing here launches
        # a kernel, which CuPy would have to compile first.
        host = np.zeros(2, np.float32)
        x, traced = cupy.asarray(host), Tracer(cupy.empty(0))

        def takes_tracers() -> bool:
            with dispatching:
                results = cupy.broadcast_to(traced, (2, 0)), cupy.negative(traced)
                is_cupy = cupy.get_array_module(traced) is cupy
            return is_cupy and all(isinstance(result, Tracer) for result in results)

        yield from super().canaries()
        yield canary_that_reports("methods", "transfer", lambda: x.set(host))
        yield canary_that_reports("assignment", "scalar_index", lambda: setitem(x, 0, 0))
        yield canary_that_reports("flat", "scalar_index", lambda: setitem(x.flat, 0, 0))
        yield canary_that_holds("functions of traced arrays", takes_tracers)

    def synchronize(self, arrays: Cotangents = ()) -> None:
        cupy.cuda.runtime.deviceSynchronize()

    def release_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()


def has_gpu() -> bool:
    try:
        return bool(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError:
        return False


def create(device: Device) -> CupyBackend:
    if device != "cuda":
        lack = f"not on {device!r}" if has_gpu() else "and sees none"
        raise Unavailable(
            f"cupy runs only on a CUDA GPU, {lack}; the numpy backend simulates it without one"
        )
    return CupyBackend(CUDA)
