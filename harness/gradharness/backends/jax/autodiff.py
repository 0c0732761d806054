"""JAX's transformations on flat lists, in torch's convention for complex cotangents.

The two conventions differ by a conjugate, so cotangents are conjugated wherever they pass between
JAX and the harness.
"""

import random
from abc import ABC, abstractmethod
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradharness.backends.jax import _private
from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction, FlatRule, Pullback
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Array
from gradharness.hooking.recorder import quiet


class Differentiable(ABC):
    """A function with its own, cheaper way to be differentiated."""

    @abstractmethod
    def vjp(self, arrays: Arrays, varying: tuple[bool, ...]) -> tuple[Arrays, Pullback]: ...


class RandomState:
    """The state of Python's and NumPy's global generators, as it is when this is made."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def has_moved(self) -> bool:
        same_numpy = all(map(np.array_equal, np.random.get_state(), self._numpy))
        return random.getstate() != self._python or not same_numpy

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def vjp(f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
    random_state = RandomState()
    outputs, pull = jax.vjp(lambda *arrays: list(f(arrays)), *primals)

    def pullback(cotangents: Cotangents) -> Cotangents:
        pairs = list(zip(outputs, cotangents, strict=True))
        if any(g is None and jnp.issubdtype(y.dtype, jnp.inexact) for y, g in pairs):
            return without_the_unused(cotangents)
        gradients = pull(
            [np.zeros(y.shape, jax.dtypes.float0) if g is None else _conjugate(g) for y, g in pairs]
        )
        return [_conjugate(g) for g in gradients]

    def without_the_unused(cotangents: Cotangents) -> Cotangents:
        """Differentiate f again without its unused outputs: a rule can tell those from zeros."""
        used = [g is not None for g in cotangents]
        random_state.restore()
        with quiet():
            _, pull_used = vjp(lambda arrays: list(compress(f(arrays), used)), primals)
        return pull_used(list(compress(cotangents, used)))

    return outputs, pullback


def jvp(f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
    try:
        outputs, pushed = jax.jvp(lambda *arrays: list(f(arrays)), tuple(primals), tuple(tangents))
    except TypeError as error:
        if _private.NO_FORWARD_MODE.search(str(error)):
            raise Unsupported("JAX has no forward mode through a custom_vjp") from error
        raise
    return outputs, [None if t.dtype == jax.dtypes.float0 else t for t in pushed]


def custom_vjp(forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
    # NumPy arrays are closed over, since as arguments JAX would turn them into tracers.
    traced = [not isinstance(array, np.ndarray) for array in inputs]

    def among_inputs(arrays: Arrays) -> Arrays:
        new = iter(arrays)
        return [next(new) if given else old for given, old in zip(traced, constants, strict=True)]

    def call(*arrays: Array) -> Arrays:
        outputs = list(forward(among_inputs(arrays)))
        dtypes[:] = [output.dtype for output in outputs]
        return outputs

    def rule(arrays: Arrays, cotangents: Arrays) -> tuple[Array | None, ...]:
        with jax.transfer_guard("allow"):  # JAX uploads the 0.
            ours = [
                jnp.zeros(g.shape, dtype) if g.dtype == jax.dtypes.float0 else _conjugate(g)
                for g, dtype in zip(cotangents, dtypes, strict=True)
            ]
        return tuple(_conjugate(g) for g in compress(backward(ours, among_inputs(arrays)), traced))

    constants = [None if given else array for given, array in zip(traced, inputs, strict=True)]
    dtypes: list[Any] = []
    function = jax.custom_vjp(call)
    # Through `function` again, so that a second derivative also uses the rule.
    function.defvjp(lambda *arrays: (function(*arrays), arrays), rule)
    outputs: Arrays = function(*compress(inputs, traced))
    return outputs


def _conjugate(cotangent: Array | None) -> Array | None:
    return cotangent.conj() if cotangent is not None and np.iscomplexobj(cotangent) else cotangent
