"""JAX as a backend.

The device "cpu" serves for bisecting old releases, so whatever needs a recent JAX or a private
interface is imported only when another device asks for it.
"""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gradharness.backends.jax import autodiff, counting, settings
from gradharness.backends.jax.containers import Containers
from gradharness.backends.jax.devices import concrete, is_numpy, sides_of
from gradharness.backends.protocol import (
    Arrays,
    Backend,
    Cotangents,
    FlatFunction,
    FlatRule,
    Partial,
    Pullback,
)
from gradharness.core.dtypes import HostArray
from gradharness.core.leaves import Leaf, View
from gradharness.core.names import Device, Phase, Place
from gradharness.core.results import ArrayInfo
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array

_REFUSED_READS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
# For a shape or a slice that depends on data, JAX has no exception of its own.
_TRACED_SIZE = re.compile(r"(Shapes|[Ss]lice \w+) must (be|have) .*(concrete|static).*Trace[rd]")


class JaxBackend(Containers, Backend):
    name = "jax"
    xp = jnp
    mutable = False

    def __init__(self, device: Device) -> None:
        self.device = device
        self._sides = sides_of(device)
        self.accelerator = self._sides.accelerator

    def is_array(self, value: object) -> bool:
        return super().is_array(value) or is_numpy(value)

    def declare_struct(self, cls: type, static: Collection[str]) -> None:
        fields = [field.name for field in dataclasses.fields(cls) if field.name not in static]
        with contextlib.suppress(ValueError):  # declared before
            jax.tree_util.register_dataclass(cls, fields, list(static))

    def describe(self, array: Array) -> ArrayInfo:
        return self._sides.describe(array)

    def view_of(self, array: Array) -> View:
        return View(weak=getattr(array, "weak_type", False))

    def put(self, leaf: Leaf) -> Array:
        # Copied first, because a CPU client takes over aligned memory as it is.
        values = np.array(leaf.value, dtype=jnp.dtype(leaf.dtype))
        if not settings.knows_internals(self._sides):
            return jax.device_put(values, self._sides.at(leaf.place))
        from gradharness.backends.jax.moving import upload

        return upload(values, self._sides.at(leaf.place), weak=leaf.view.weak)

    def fetch(self, array: Array) -> HostArray:
        return np.array(array, dtype=np.float32 if array.dtype == jnp.bfloat16 else None)

    def move(self, array: Array, place: Place) -> Array:
        if self.device == "cpu":
            return jnp.asarray(array)
        from gradharness.backends.jax.moving import move

        return move(self._sides, array, place)

    def device_of(self, array: Array) -> Any:
        value = concrete(array)
        if value is None:
            return None  # In a compiled program, whatever is made is beside everything else.
        if self._sides.place_of(value) == "host":
            return self._sides.host
        return self.accelerator if self.device == "sim" else value.device

    def vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        whole = f if isinstance(f, Partial) else Partial(f, primals, (True,) * len(primals))
        if isinstance(whole.f, autodiff.Differentiable):
            arrays = dataclasses.replace(whole, f=list)(primals)
            return whole.f.vjp(arrays, whole.varying)
        return autodiff.vjp(f, primals)

    def jvp(self, f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
        return autodiff.jvp(f, primals, tangents)

    def custom_vjp(self, forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
        return autodiff.custom_vjp(forward, backward, inputs)

    def vmap(self, f: FlatFunction) -> FlatFunction:
        return lambda arrays: jax.vmap(lambda rows: list(f(rows)))(list(arrays))

    def compile(self, f: FlatFunction) -> FlatFunction:
        def function(arrays: Arrays) -> Arrays:
            return list(f(arrays))

        function.__name__ = settings.OPTIMISED
        compiled = jax.jit(function)
        return lambda arrays: compiled(list(arrays))

    def stage(self, f: FlatFunction) -> FlatFunction:
        if not settings.knows_internals(self._sides):
            return f
        from gradharness.backends.jax.staging import Staged

        return Staged(self._sides, f)

    def count_operations(self, f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
        return counting.count_operations(f, primals)

    def evaluating(self, seed: int, *, wide: bool) -> AbstractContextManager[None]:
        """JAX has no random state to seed."""
        return settings.evaluating(self._sides, wide=wide)

    def hooks(self) -> AbstractContextManager[None]:
        from gradharness.backends.jax.hooks import hooks

        return hooks(self._sides)

    def synchronize(self, arrays: Cotangents = ()) -> None:
        jax.block_until_ready([concrete(array) for array in arrays])
        jax.effects_barrier()

    def responsible(self) -> tuple[Site | None, Phase | None]:
        from gradharness.backends.jax.calls import current_phase, current_site

        return current_site(), current_phase()

    def operations_run(self) -> int | None:
        if self.device != "sim":
            return None
        from gradharness.backends.jax.executions import Executions

        return Executions.count

    def forget_traces(self) -> None:
        jax.clear_caches()

    def classify(self, error: BaseException) -> Literal["device", "host_read"] | None:
        if isinstance(error, _REFUSED_READS) or _TRACED_SIZE.search(str(error)):
            return "host_read"
        if isinstance(error, ValueError) and "incompatible devices" in str(error):
            return "device"
        return None
