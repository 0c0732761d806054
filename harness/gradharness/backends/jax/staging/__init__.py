"""Running a function and its backward pass as one compiled program.

Eagerly, each operation is compiled anew for every shape. A function is staged only if that behaves
as an eager run does, which `tracing` decides. A program has no effects, so if it fails the function
can safely be run again eagerly.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradharness.backends.jax import autodiff, meshes, pallas
from gradharness.backends.jax.devices import DevicePair
from gradharness.backends.jax.own_copies import upload, upload_to_mesh
from gradharness.backends.jax.staging.compiling import SMALL
from gradharness.backends.jax.staging.tracing import faithful_trace, or_else_eagerly
from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction, Partial, Pullback
from gradharness.core.trees import Array
from gradharness.hooking.recorder import listeners, quiet


@dataclass(frozen=True)
class _BothPasses:
    """One program for both passes: running it twice costs less than compiling a second one."""

    program: Any  # (arrays, cotangents) -> (outputs, gradients)
    ones: Cotangents  # for when only the outputs are wanted; None for one that is not inexact

    def forward(self, arrays: Arrays) -> Arrays:
        outputs: Arrays = self.program(list(arrays), self.ones)[0]
        return outputs

    def backward(self, arrays: Arrays, cotangents: Cotangents) -> Cotangents:
        if meshes.is_in_use():  # XLA chose the layouts of the outputs, and so of these.
            with quiet(), jax.transfer_guard("allow"):
                cotangents = jax.device_put(list(cotangents), self.program.input_shardings[0][1])
        gradients: Cotangents = self.program(list(arrays), list(cotangents))[1]
        return gradients


@dataclass
class _Programs:
    """The programs for one set of shapes, dtypes and settings."""

    forward: FlatFunction | None = None
    # By the arguments that vary, and by whether guards were on. None: it has to run eagerly.
    both: dict[tuple[tuple[bool, ...], bool], _BothPasses | None] = field(default_factory=dict)


class Staged(autodiff.Differentiable):
    """A function that is evaluated and differentiated by compiled programs where it can be."""

    def __init__(self, pair: DevicePair, f: FlatFunction) -> None:
        self._pair = pair
        self._f: FlatFunction = lambda arrays: list(f(arrays))
        self._programs: dict[Hashable, _Programs] = {}

    def __call__(self, arrays: Arrays) -> Arrays:
        programs = self._programs_for(arrays)
        if programs is not None and not listeners():
            if programs.forward is None:
                programs.forward = self._forward(programs, list(arrays))
            if programs.forward is not self._f:
                with or_else_eagerly():
                    return programs.forward(list(arrays))
        return self._f(arrays)

    def vjp(self, arrays: Arrays, varying: tuple[bool, ...]) -> tuple[Arrays, Pullback]:
        if both := self._both_passes(list(arrays), varying):
            with or_else_eagerly():
                return both.forward(arrays), functools.partial(self._pull, both, arrays, varying)
        return self._eager_vjp(arrays, varying)

    def _pull(
        self, both: _BothPasses, arrays: Arrays, varying: tuple[bool, ...], cotangents: Cotangents
    ) -> Cotangents:
        # The program uses every inexact output, and zeros do not stand in for an unused one.
        pairs = zip(cotangents, both.ones, strict=True)
        if all(one is None or self._is_on_device(g) for g, one in pairs):
            with or_else_eagerly():
                return both.backward(arrays, cotangents)
        return self._eager_vjp(arrays, varying)[1](cotangents)

    def _eager_vjp(self, arrays: Arrays, varying: tuple[bool, ...]) -> tuple[Arrays, Pullback]:
        return autodiff.vjp(Partial(self._f, arrays, varying), list(compress(arrays, varying)))

    def _is_on_device(self, array: Any) -> bool:
        plain = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        if plain and meshes.is_in_use():
            return self._pair.device == "cpu" or self._pair.place_of(array) == "device"
        return plain and array.device == self._pair.accelerator

    def _programs_for(self, arrays: Arrays) -> _Programs | None:
        if not all(map(self._is_on_device, arrays)):
            return None
        settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision
        key = *map(jax.typeof, arrays), *settings, *meshes.in_use(), pallas.MODE.value
        return self._programs.setdefault(key, _Programs())

    def _forward(self, programs: _Programs, arrays: Arrays) -> FlatFunction:
        both = next(filter(None, programs.both.values()), None)
        if both and sum(array.size for array in arrays) <= SMALL:
            return both.forward
        return self._program(self._f, arrays) or self._f

    def _both_passes(self, arrays: Arrays, varying: tuple[bool, ...]) -> _BothPasses | None:
        programs, watched = self._programs_for(arrays), bool(listeners())
        if programs is None:
            return None
        if both := programs.both.get((varying, True)):
            return both
        if (varying, watched) not in programs.both:
            programs.both[varying, watched] = self._compile(arrays, varying)
        return programs.both[varying, watched]

    def _compile(self, arrays: Arrays, varying: tuple[bool, ...]) -> _BothPasses | None:
        forward = faithful_trace(self._pair, self._f, arrays)
        if forward is None:
            return None
        ones = [
            self._ones(y) if jnp.issubdtype(y.dtype, jnp.inexact) else None
            for y in forward.jaxpr.out_avals
        ]

        def both_passes(arrays: Arrays, cotangents: Cotangents) -> Any:
            outputs, pullback = self._eager_vjp(arrays, varying)
            return outputs, pullback(cotangents)

        program = self._program(both_passes, arrays, ones)
        return None if program is None else _BothPasses(program, ones)

    def _ones(self, like: Any) -> Array:
        values = np.ones(like.shape, like.dtype)
        if not meshes.is_in_use():
            return upload(values, self._pair.accelerator)
        return upload_to_mesh(values, meshes.spread_of_type(like))

    def _program(self, function: Callable[..., Any], *args: Any) -> Any:
        if (traced := faithful_trace(self._pair, function, *args)) is not None:
            with or_else_eagerly():
                return traced.lower().compile()
        return None
