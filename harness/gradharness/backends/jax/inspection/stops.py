"""Finding the calls of `stop_gradient`, and holding their values fixed.

A value inside a compiled loop cannot be recorded and played back. So f runs under `vmap` at the
origin and at the new point together, and a stop gives both the origin's value.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from gradharness.backends.inspection import Stop
from gradharness.backends.jax.jaxprs import walk
from gradharness.backends.jax.stack_frames import jax_frames
from gradharness.backends.protocol import Arrays, FlatFunction, Partial
from gradharness.core.source_lines import user_site
from gradharness.hooking.cpython import Interception

_POINTS = "gradharness_points"  # the name of the mapped axis
_marks: dict[Stop, str] = {}
_HELD = jax.make_user_context(frozenset())  # part of the key of JAX's caches
_CALLED_BY_USERS = {"stop_gradient", "map", "tree_map"}  # JAX's own stops change no gradient.


@contextmanager
def _meeting(meet: Callable[[Stop, Any], Any]) -> Iterator[None]:
    def hook(stop_gradient: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(x: Any) -> Any:
            names = [frame.f_code.co_name for frame in jax_frames()]
            stopped = stop_gradient(x)
            if names and ("stop_gradient" in names or names[-1] not in _CALLED_BY_USERS):
                return stopped
            return meet(Stop("stop_gradient", user_site()), stopped)

        return run

    with Interception(jax.lax.stop_gradient, hook):
        yield


def stops_in(f: FlatFunction, primals: Arrays) -> list[Stop]:
    """Return the stops in f's trace. They are marked there, since a cached trace runs no hook."""

    def mark(stop: Stop, value: Any) -> Any:
        return checkpoint_name(value, _marks.setdefault(stop, f"gradharness_stop_{len(_marks)}"))

    with _meeting(mark), _HELD(None), suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        jaxpr = jax.make_jaxpr(lambda arrays: list(f(arrays)))(list(primals))
        names = {step.equation.params["name"] for step in walk(jaxpr) if step.name == "name"}
        return [stop for stop, name in _marks.items() if name in names]
    return []  # f cannot be traced.


def holding(
    f: FlatFunction, origin: Arrays, varying: Sequence[bool], stops: Collection[Stop]
) -> FlatFunction:
    def at_origin(leaf: Any) -> Any:
        inexact = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        return jax.lax.all_gather(leaf, _POINTS)[0] if inexact else leaf

    def hold(stop: Stop, value: Any) -> Any:
        return jax.tree.map(at_origin, value) if stop in stops else value

    def both_points(old: Arrays, new: Arrays) -> Arrays:
        pairs = [jnp.stack([a, b]) for a, b, moves in zip(old, new, varying, strict=True) if moves]
        partial = Partial(f, new, tuple(varying))
        with _meeting(hold), _HELD(frozenset(stops)):
            return [y[1] for y in jax.vmap(lambda x: list(partial(x)), axis_name=_POINTS)(pairs)]

    compiled = jax.jit(both_points)
    return lambda arrays: list(compiled(list(origin), list(arrays)))
