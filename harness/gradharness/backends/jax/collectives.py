"""What a traced program shows of its collectives and of the layouts that it asks for."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from gradharness.backends.jax import _private
from gradharness.backends.jax.jaxprs import Step, bodies, walk
from gradharness.backends.jax.staging.tracing import or_else_eagerly
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.core.source_lines import Site

_SUMS = ("psum", "psum_invariant", "reduce_scatter")
_SAME_VALUES = ("pvary", "convert_element_type", "reshape", "gradharness_mark")
_PLACING = ("sharding_constraint", "device_put", "reshard", "shard_map")


def sums_of_sums(f: FlatFunction, arrays: Arrays) -> dict[Site | None, int]:
    """Return each line that sums over an axis what was just summed over it, with the axis's size.

    A mean of a sum changes nothing, and is left out.
    """
    with or_else_eagerly():
        steps = list(walk(jax.make_jaxpr(f)(list(arrays))))
        return dict(_sums_of_sums(steps))
    return {}


def _sums_of_sums(steps: list[Step]) -> Iterator[tuple[Site | None, int]]:
    summed: dict[int, set[str]] = {}  # by the id of a variable, the axes that it is a sum over
    divided = {id(step.equation.invars[0]) for step in steps if step.name == "div"}
    for step in steps:
        equation = step.equation
        if step.name not in (*_SUMS, *_SAME_VALUES):
            continue
        axes = set(equation.params.get("axes") or equation.params.get("axis_name") or ())
        for given, result in zip(equation.invars, equation.outvars, strict=False):
            before = summed.get(id(given), set())
            if step.name in _SAME_VALUES:
                summed[id(result)] = before
                continue
            summed[id(result)] = before | axes if step.name != "reduce_scatter" else before - axes
            for axis in before & axes if id(result) not in divided else ():
                if (size := given.aval.sharding.mesh.shape[axis]) > 1:
                    yield step.site, size


def line_that_places(
    both_passes: Callable[[Arrays], tuple[Arrays, Arrays]], arrays: Arrays, index: int
) -> Site | None:
    """Return the line of a backward rule that gives this gradient its layout, if one does.

    Otherwise XLA chose the layout, or it mirrors one that the forward pass asked for.
    """
    with or_else_eagerly():
        forward = jax.make_jaxpr(lambda xs: both_passes(xs)[0])(list(arrays))
        live, _ = _dead_code_removed(forward)
        backward = jax.make_jaxpr(lambda xs: both_passes(xs)[1][index])(list(arrays))
        last = _producer(backward.jaxpr, 0)
        if last and last.name in _PLACING and last.site not in {step.site for step in walk(live)}:
            return last.site
    return None


def _dead_code_removed(closed: Any) -> Any:
    return _private.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))


def _producer(jaxpr: Any, index: int, outer: tuple[Any, ...] = ()) -> Step | None:
    """Return the equation that gives an output, looking inside `jit`."""
    wanted = jaxpr.outvars[index]
    for equation in reversed(jaxpr.eqns):
        at = next((i for i, var in enumerate(equation.outvars) if var is wanted), None)
        if at is None:
            continue
        step = Step(equation, (equation, *outer), 1)
        if step.name == "jit":
            return _producer(bodies(equation)[0].jaxpr, at, step.outwards)
        if step.name != "gradharness_mark":
            return step
        wanted = equation.invars[0]
    return None
