"""Telling a fixed handful of element reads in a compiled program from a walk over the array.

XLA fuses such reads into their neighbours, so they cost no kernel. A walk repeats one instruction.
"""

import dis
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from traceback import walk_stack
from typing import Any

import jax.numpy as jnp

from gradharness.backends.jax import _private
from gradharness.backends.jax.jaxprs import Step, bodies, walk
from gradharness.backends.jax.stack_frames import module_of
from gradharness.core.source_lines import is_users

HANDFUL = 16  # reads at one line
_OUR_TRACES = ("gradharness.backends.jax.staging", "gradharness.run.")  # which users do not make
_LOOPS = ("scan", "while")
_ARITHMETIC = ("mul", "div", "dot_general", "conv_general_dilated")  # Walks add up cotangents too.


def origin_in_trace() -> Hashable | None:
    """Return the calls that lead from the user's trace to here, or None outside such a trace."""
    calls = []
    for frame, _ in walk_stack(sys._getframe(1)):
        if _private.STARTS_A_TRACE in frame.f_code.co_name:
            break
        if module_of(frame).startswith(_OUR_TRACES):
            return None
        if is_users(module_of(frame)):
            calls.append((frame.f_code, frame.f_lasti))
    else:
        return None
    if calls and dis.opname[calls[0][0].co_code[calls[0][1]]] == "UNPACK_SEQUENCE":
        return "unpacking", hash(tuple(calls))  # `a, b = x` reads as often as it has names.
    return hash(tuple(calls))


def fused(reads: Sequence[tuple[Step, Hashable, Hashable]]) -> list[bool]:
    """Return whether each read, given with its origin and its line, is one of a fixed handful."""
    by_origin, by_line = Counter(read[1] for read in reads), Counter(read[2] for read in reads)
    by_body = Counter((_body_of(step), origin) for step, origin, _ in reads)
    loops = {id(loop): loop for step, _, _ in reads if (loop := innermost_loop(step))}
    busy = {key for key, loop in loops.items() if _computes_arrays(loop)}

    def is_fused(step: Step, origin: Hashable, line: Hashable) -> bool:
        unpacks = isinstance(origin, tuple)
        if loop := innermost_loop(step):  # A solver reads its tables there, beside the real work.
            return id(loop) in busy and (by_body[_body_of(step), origin] == 1 or unpacks)
        return (by_origin[origin] == 1 or unpacks) and by_line[line] <= HANDFUL

    return [is_fused(*read) for read in reads]


def innermost_loop(step: Step) -> Any:
    return next((e for e in step.outwards if e.primitive.name in _LOOPS), None)


def _body_of(step: Step) -> tuple[int, ...]:
    return tuple(map(id, step.outwards[1:]))


def _computes_arrays(loop: Any) -> bool:
    """Return whether a loop does arithmetic on whole arrays, and not only on single elements."""
    steps = (step for body in bodies(loop) for step in walk(body))
    results = (var.aval for s in steps if s.name in _ARITHMETIC for var in s.equation.outvars)
    return any(y.size > 1 and jnp.issubdtype(y.dtype, jnp.inexact) for y in results)
