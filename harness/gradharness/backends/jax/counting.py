"""Counting the operations of a forward and a backward pass, by the user's line."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradharness.backends.jax.callers import site_of
from gradharness.backends.jax.jaxprs import bodies, walk
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.core.source_lines import Site
from gradharness.hooking.patching import patched


def count_operations(f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
    def both_passes(*arrays: Any) -> Any:
        def inexact_outputs(*arrays: Any) -> Arrays:
            return [y for y in f(arrays) if jnp.issubdtype(y.dtype, jnp.inexact)]

        outputs, pullback = jax.vjp(inexact_outputs, *arrays)
        return pullback(outputs)

    try:
        steps = list(walk(jax.make_jaxpr(both_passes)(*primals)))
    except Exception:  # If the fault is not tracing's, running the code raises it again.
        return _count_by_running(both_passes, primals)
    if any(step.name == "while" for step in steps):
        return _count_by_running(both_passes, primals)
    counts: Counter[Site | None] = Counter()
    for step in steps:
        if step.name == "scan":
            counts[step.site] += step.turns * step.equation.params["length"]
        elif not bodies(step.equation):
            counts[step.site] += step.turns
    return counts


def _count_by_running(function: Callable[..., Any], arrays: Arrays) -> Counter[Site | None]:
    """With jit off, JAX's loops are Python's, and each operation passes through one method."""
    from jax._src import core, source_info_util

    counts: Counter[Site | None] = Counter()

    def counted(original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any) -> Any:
            counts[site_of(source_info_util.current().traceback)] += 1
            return original(*args)

        return hook

    with jax.disable_jit(), patched(core.EvalTrace, "process_primitive", counted):
        function(*arrays)
    return counts
