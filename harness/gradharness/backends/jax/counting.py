"""Counting the operations of a forward and a backward pass, by the user's line."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp

from gradharness.backends.jax import _private
from gradharness.backends.jax.jaxprs import bodies, walk
from gradharness.backends.jax.stack_frames import current_site
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.core.source_lines import Site


def count_operations(f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
    def inexact_outputs(*arrays: Any) -> Arrays:
        return [y for y in f(arrays) if jnp.issubdtype(y.dtype, jnp.inexact)]

    def both_passes(arrays: Arrays) -> Any:
        outputs, pullback = jax.vjp(inexact_outputs, *arrays)
        return pullback(outputs)

    try:
        jaxpr = jax.make_jaxpr(both_passes)(list(primals))
    except Exception:  # Unless tracing caused it, running the code raises it again.
        return count_by_running(both_passes, primals)
    counts: Counter[Site | None] = Counter()
    for step in walk(jaxpr):
        if step.name == "while":
            return count_by_running(both_passes, primals)
        if step.name == "scan":
            counts[step.site] += step.runs * step.equation.params["length"]
        elif not bodies(step.equation):
            counts[step.site] += step.runs
    return counts


def count_by_running(f: FlatFunction, arrays: Arrays) -> Counter[Site | None]:
    """Count with jit off, where loops run in Python and each operation goes through one method."""
    counts: Counter[Site | None] = Counter()

    def counted(call: _private.Call) -> Any:
        counts[current_site()] += 1
        return call()

    with jax.disable_jit(), _private.hooked(_private.EvalTrace, "process_primitive", counted):
        f(arrays)
    return counts
