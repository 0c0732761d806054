"""Recording the calls that a JAX function makes, with the values of their arguments."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from gradharness.backends.inspection import Keep, Part
from gradharness.backends.jax._private import Call, hooked
from gradharness.backends.jax.hooks.rules import is_hand_written
from gradharness.backends.jax.jaxprs import bodies, walk
from gradharness.backends.jax.stack_frames import site_of
from gradharness.backends.protocol import Arrays
from gradharness.hooking.rule_calls import RuleCall, make_call

_TRACE = jax.make_user_context(0)  # part of the key of JAX's caches
_serials = itertools.count(1)


def traced_afresh() -> AbstractContextManager[None]:
    """Return a context that reuses no cached trace, which would keep a hook from running."""
    context: AbstractContextManager[None] = _TRACE(next(_serials))
    return context


@contextmanager
def rules_intercepted() -> Iterator[None]:
    """Send the calls of the user's `custom_jvp` and `custom_vjp` functions to `make_call`."""

    def called(call: Call, function: Any, args: Any, kwargs: Any) -> Any:
        if not is_hand_written(function):
            return call()

        def with_rule(*args: Any, **kwargs: Any) -> Any:
            return call(args=args, kwargs=kwargs)

        name = f"the rule of {getattr(function, '__name__', 'a function')}"
        return make_call(RuleCall(name, function, args, kwargs, with_rule, function.fun))

    with (
        hooked(jax.custom_jvp, "__call__", called, "self", "args", "kwargs"),
        hooked(jax.custom_vjp, "__call__", called, "self", "args", "kwargs"),
        traced_afresh(),
    ):
        yield


def tap(arrays: Arrays, keep: Keep) -> Arrays:
    """Pass arrays through a function whose rule learns which have tangents, and calls back."""
    traced = [isinstance(array, jax.core.Tracer) for array in arrays]

    def merged(new: Any, others: Any) -> list[Any]:
        new = iter(new)
        return [next(new) if given else old for given, old in zip(traced, others, strict=True)]

    def rule(primals: Any, tangents: Any) -> Any:
        flags = merged([type(t) is not SymbolicZero for t in tangents], [False] * len(arrays))
        jax.debug.callback(lambda *values: keep(merged(values, arrays), flags), *primals)
        return primals, tangents

    identity = jax.custom_jvp(lambda *values: values)
    identity.defjvp(rule, symbolic_zeros=True)
    return merged(identity(*itertools.compress(arrays, traced)), arrays) if any(traced) else arrays


def operations(jaxpr: Any, primals: Arrays) -> list[Part]:
    """Evaluate a program, and return each of its operations that depends on the arguments."""
    parts: list[Part] = []
    _evaluate(jaxpr, [(array, True) for array in primals], parts)
    return parts


def _evaluate(closed: Any, given: list[tuple[Any, bool]], parts: list[Part]) -> list[Any]:
    """Return a value for each output, with whether a gradient flows from it."""
    known = {var: (x, False) for var, x in zip(closed.jaxpr.constvars, closed.consts, strict=True)}
    known.update(zip(closed.jaxpr.invars, given, strict=True))

    def read(var: Any) -> Any:
        return (var.val, False) if isinstance(var, jax.extend.core.Literal) else known[var]

    for equation in closed.jaxpr.eqns:
        inputs, name = list(map(read, equation.invars)), equation.primitive.name
        if name == "jit" and any(step.site for step in walk(equation.params["jaxpr"])):
            results = _evaluate(equation.params["jaxpr"], inputs, parts)  # the user's own
        else:
            f, args = (
                functools.partial(_apply, equation, closed.jaxpr.debug_info),
                [jnp.asarray(x) for x, _ in inputs],
            )
            varying = [x for x, (_, varies) in zip(args, inputs, strict=True) if varies]
            results = [(y, bool(varying) and _is_inexact(y)) for y in f(*args)]
            if any(varies for _, varies in results) and name != "stop_gradient":
                label, site = str(equation.params.get("name", name)), site_of(equation.source_info)
                parts.append(Part("operation", label, f, args, {}, varying, site))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, closed.jaxpr.outvars))


def _apply(equation: Any, debug_info: Any, *args: Any) -> list[Any]:
    pairs = zip(equation.invars, args, strict=True)
    if bodies(equation) and any(v.aval.dtype != x.dtype for v, x in pairs):
        raise TypeError("the operation was traced for other dtypes")
    invars = [jax.extend.core.Var(var.aval) for var in equation.invars]
    alone = equation.replace(invars=invars)
    jaxpr = jax.extend.core.Jaxpr(
        [], invars, alone.outvars, [alone], alone.effects, debug_info.with_unknown_names()
    )
    return list(jax.core.eval_jaxpr(jaxpr, [], *args))


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))
