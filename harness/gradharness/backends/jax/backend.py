"""JAX as a backend.

The device "cpu" has to work on old releases, for bisecting. So the modules that need a recent JAX
are imported where they are used.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gradharness.backends.jax import _private, autodiff, counting, meshes, settings, stack_frames
from gradharness.backends.jax.containers import Containers
from gradharness.backends.jax.devices import concrete, is_numpy, pair_for
from gradharness.backends.protocol import (
    Arrays,
    Backend,
    Canary,
    Cotangents,
    FlatFunction,
    Partial,
    Pullback,
)
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import GuardDisarmed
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


class JaxBackend(Containers, Backend):
    name = "jax"
    xp = jnp
    mutable = False
    jvp, custom_vjp = staticmethod(autodiff.jvp), staticmethod(autodiff.custom_vjp)
    count_operations = staticmethod(counting.count_operations)
    on_mesh = staticmethod(meshes.on_mesh)
    default_mode = staticmethod(settings.default_mode)

    def __init__(self, device: Device) -> None:
        if device != "cpu" and not _private.IS_SUPPORTED:
            raise GuardDisarmed(f"JAX {jax.__version__} is too old for the guards: upgrade it")
        self.device = device
        self._pair = pair_for(device)
        self.accelerator = self._pair.accelerator

    def is_array(self, value: object) -> bool:
        return super().is_array(value) or is_numpy(value)

    def declare_struct(self, cls: type, static: Collection[str]) -> None:
        fields = [field.name for field in dataclasses.fields(cls) if field.name not in static]
        with contextlib.suppress(ValueError):  # declared before
            jax.tree_util.register_dataclass(cls, fields, list(static))

    def describe(self, array: Array) -> ArrayInfo:
        return self._pair.describe(array)

    def view_of(self, array: Array) -> View:
        return View(weak=getattr(array, "weak_type", False))

    def sharding_of(self, array: Array) -> Hashable:
        return meshes.spread_of(array) if _private.IS_SUPPORTED else None

    def put(self, leaf: Leaf) -> Array:
        # Copied first, because a CPU client would share aligned memory with NumPy.
        values = np.array(leaf.value, dtype=jnp.dtype(leaf.dtype))
        if not _private.IS_SUPPORTED:
            return jax.device_put(values, self._pair.at(leaf.place))
        from gradharness.backends.jax.own_copies import upload, upload_to_mesh

        if (leaf.place == "device" or self.device == "cpu") and meshes.is_in_use():
            return upload_to_mesh(values, leaf.sharding, weak=leaf.view.weak)
        return upload(values, self._pair.at(leaf.place), weak=leaf.view.weak)

    def fetch(self, array: Array) -> HostArray:
        with jax.transfer_guard_device_to_host("allow"):
            return np.array(array, dtype=np.float32 if array.dtype == jnp.bfloat16 else None)

    def move(self, array: Array, place: Place) -> Array:
        if self.device == "cpu":
            with jax.transfer_guard("allow"):
                return jnp.asarray(array)
        from gradharness.backends.jax.own_copies import move

        return move(self._pair, array, place)

    def device_of(self, array: Array) -> Any:
        value = concrete(array)
        if value is None:
            return None  # A compiled program makes all of its arrays on its one device.
        if self._pair.place_of(value) == "host":
            return self._pair.host
        return self.accelerator if self.device == "sim" else value.device

    def vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        whole = f if isinstance(f, Partial) else Partial(f, primals, (True,) * len(primals))
        if isinstance(whole.f, autodiff.Differentiable):
            arrays = dataclasses.replace(whole, f=list)(primals)
            return whole.f.vjp(arrays, whole.varying)
        return autodiff.vjp(f, primals)

    def vmap(self, f: FlatFunction) -> FlatFunction:
        return lambda arrays: jax.vmap(lambda rows: list(f(rows)))(list(arrays))

    def compile(self, f: FlatFunction) -> FlatFunction:
        def function(arrays: Arrays) -> Arrays:
            return list(f(arrays))

        function.__name__ = settings.OPTIMISED
        compiled = jax.jit(function)
        return lambda arrays: compiled(list(arrays))

    def stage(self, f: FlatFunction) -> FlatFunction:
        if not _private.IS_SUPPORTED:
            return f
        from gradharness.backends.jax.staging import Staged

        return Staged(self._pair, f)

    def evaluating(self, seed: int, *, wide: bool) -> AbstractContextManager[None]:
        return settings.evaluating(self._pair, wide=wide)  # JAX has no global generator to seed.

    @contextlib.contextmanager
    def raising_on_overflow(self) -> Iterator[None]:
        with jax.disable_jit(), jax.debug_infs(True):
            yield

    def filling_new_memory(self) -> AbstractContextManager[object]:
        if not _private.IS_SUPPORTED:
            return contextlib.nullcontext()
        from gradharness.backends.jax import pallas

        return pallas.checking_memory()

    def hooks(self) -> AbstractContextManager[None]:
        from gradharness.backends.jax.hooks import installed

        return installed(self._pair)

    def canaries(self) -> Iterable[Canary]:
        if not _private.IS_SUPPORTED:
            return ()
        from gradharness.backends.jax.canaries import canaries

        return canaries(self._pair)

    def synchronize(self, arrays: Cotangents = ()) -> None:
        jax.block_until_ready([concrete(array) for array in arrays])
        jax.effects_barrier()

    def responsible(self) -> tuple[Site | None, Phase | None]:
        return stack_frames.current_site(), stack_frames.current_phase()

    def operations_run(self) -> int | None:
        if self.device != "sim":
            return None
        from gradharness.backends.jax.hooks.executions import runs

        return runs["programs"]

    def forget_traces(self) -> None:
        jax.clear_caches()

    def classify(self, error: BaseException) -> Literal["device", "host_read"] | None:
        if isinstance(error, _REFUSED_READS) or _private.TRACED_SIZE.search(str(error)):
            return "host_read"
        if refused := _private.REFUSED_TRANSFER.search(str(error)):  # by the user's own guard
            return "host_read" if refused[1] == "device-to-host" else "device"
        if isinstance(error, ValueError) and _private.MIXED_DEVICES.search(str(error)):
            return "device"
        return None
