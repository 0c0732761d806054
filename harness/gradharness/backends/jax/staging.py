"""Running a function and its backward pass as one compiled program.

Run eagerly, each operation is compiled anew for every shape. A function is staged only when that
cannot be told from running it eagerly; `tracing` decides.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config
from jax._src.interpreters.ad import LinearizeTracer

from gradharness.backends.jax.compiling import SMALL
from gradharness.backends.jax.devices import Sides, concrete
from gradharness.backends.jax.tracing import faithful_trace
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.guards.recorder import listeners, quiet
from gradharness.trees import Array


@dataclass(frozen=True)
class _BothPasses:
    """One program serves for either pass, since a second compilation costs more than a rerun."""

    program: Any  # (arrays, cotangents of the inexact outputs) -> (outputs, gradients)
    any_cotangents: Arrays

    def forward(self, arrays: Arrays) -> Arrays:
        outputs: Arrays = self.program(list(arrays), self.any_cotangents)[0]
        return outputs


class Staged:
    def __init__(self, sides: Sides, f: FlatFunction) -> None:
        self._sides = sides
        self._f: FlatFunction = lambda arrays: list(f(arrays))
        # By signature. None means that the function must run eagerly.
        self._forwards: dict[Hashable, Any] = {}
        self._both: dict[Hashable, dict[tuple[tuple[bool, ...], bool], _BothPasses | None]] = {}

    def __call__(self, arrays: Arrays) -> Arrays:
        values = [concrete(array) for array in arrays]
        if not all(
            isinstance(v, jax.Array) and v.device == self._sides.accelerator for v in values
        ):
            return self._f(arrays)
        signature = (*map(jax.typeof, values), *_settings())
        varying = tuple(array is not value for array, value in zip(arrays, values, strict=True))
        if any(varying) and all(map(_is_plain_or_in_one_vjp, arrays)):
            both = self._both_passes(signature, values, varying)
            return self._differentiated(both, arrays, varying) if both else self._f(arrays)
        if listeners():
            return self._f(arrays)
        if not any(varying) and sum(array.size for array in arrays) <= SMALL:
            for both in filter(None, self._both.get(signature, {}).values()):
                return both.forward(arrays)
        if signature not in self._forwards:
            jitted = jax.jit(self._f)
            traced = faithful_trace(self._sides, jitted, list(values))
            self._forwards[signature] = traced and jitted
        # Under other transformations, JAX would stage a backward pass that nobody has examined.
        forward = None if any(varying) else self._forwards[signature]
        outputs: Arrays = (forward or self._f)(list(arrays))
        return outputs

    def _both_passes(
        self, signature: Hashable, values: Arrays, varying: tuple[bool, ...]
    ) -> _BothPasses | None:
        known, watched = self._both.setdefault(signature, {}), bool(listeners())
        if both := known.get((varying, True)):
            return both
        if (varying, watched) not in known:
            known[varying, watched] = self._compile(list(values), varying)
        return known[varying, watched]

    def _compile(self, values: Arrays, varying: tuple[bool, ...]) -> _BothPasses | None:
        forward = faithful_trace(self._sides, jax.jit(self._f), values)
        if forward is None:
            return None
        with quiet():
            ones = [
                jax.device_put(np.ones(y.shape, y.dtype), self._sides.accelerator)
                for y in _inexact(forward.out_info)
            ]
        both = jax.jit(functools.partial(self._both_ways, varying))
        traced = faithful_trace(self._sides, both, values, ones)
        return traced and _BothPasses(traced.lower().compile(), ones)

    def _both_ways(self, varying: tuple[bool, ...], arrays: Arrays, cotangents: Arrays) -> Any:
        def partial(*primals: Array) -> tuple[Arrays, Arrays]:
            new = iter(primals)
            pairs = zip(varying, arrays, strict=True)
            outputs = self._f([next(new) if varies else array for varies, array in pairs])
            return _inexact(outputs), outputs

        primals = [array for varies, array in zip(varying, arrays, strict=True) if varies]
        _, pullback, outputs = jax.vjp(partial, *primals, has_aux=True)
        return outputs, pullback(cotangents)

    def _differentiated(
        self, both: _BothPasses, arrays: Arrays, varying: tuple[bool, ...]
    ) -> Arrays:
        def rule(values: Arrays, cotangents: Arrays) -> tuple[Arrays]:
            given = [list(values), _inexact(cotangents)]
            traced = any(isinstance(g, jax.core.Tracer) for g in cotangents)
            _, gradients = self._both_ways(varying, *given) if traced else both.program(*given)
            new = iter(gradients)
            return ([next(new) if varies else None for varies in varying],)

        function = jax.custom_vjp(lambda values: both.forward(values))
        function.defvjp(lambda values: (both.forward(values), values), rule)
        outputs: Arrays = function(list(arrays))
        return outputs


def _is_plain_or_in_one_vjp(array: Array) -> bool:
    value = array.primal if isinstance(array, LinearizeTracer) else array
    return not isinstance(value, jax.core.Tracer)


def _inexact(arrays: Arrays) -> Arrays:
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]


def _settings() -> tuple[Any, ...]:
    return config.enable_x64.value, config.default_matmul_precision.value
