"""Telling a fixed handful of element reads in a compiled program from a walk over the array.

XLA fuses such reads into their neighbours, so they cost no kernel. A walk repeats one instruction.
"""

import dis
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from traceback import walk_stack
from types import CodeType
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradharness.backends.jax import _private
from gradharness.backends.jax.jaxprs import Step, bodies, walk
from gradharness.backends.jax.stack_frames import module_of
from gradharness.core.source_lines import is_users

HANDFUL = 16  # reads at one line
_OUR_TRACES = ("gradharness.backends.jax.staging", "gradharness.run.")  # which users do not make
_LOOPS = ("scan", "while")
_ARITHMETIC = ("mul", "div", "dot_general", "conv_general_dilated")  # Walks add up cotangents too.


class Origin(NamedTuple):
    """Where in the user's trace a read was made."""

    calls: int  # a hash of the instructions that lead there
    leaves: tuple[int, ...]  # the ids of what `tree.map` is at: it repeats them for each array
    unpacks: bool  # `a, b = x` reads as often as it has names


def origin_in_trace() -> Origin | None:
    """Return the origin of the current read, or None outside a trace of the user's."""
    calls: list[tuple[CodeType, int]] = []
    leaves: list[int] = []
    for frame, _ in walk_stack(sys._getframe(1)):
        if _private.STARTS_A_TRACE in frame.f_code.co_name:
            break
        if module_of(frame).startswith(_OUR_TRACES):
            return None
        if frame.f_code.co_qualname == _private.MAPS_A_TREE:
            leaves += map(id, frame.f_locals[_private.MAPPED_LEAVES])
        elif is_users(module_of(frame)):
            calls.append((frame.f_code, frame.f_lasti))
    else:
        return None
    unpacks = any(dis.opname[code.co_code[at]] == "UNPACK_SEQUENCE" for code, at in calls[:1])
    return Origin(hash(tuple(calls)), tuple(leaves), unpacks)


def fused(reads: Sequence[tuple[Step, Origin, Hashable]]) -> list[bool]:
    """Return whether each read, given with its origin and its line, is one of a fixed handful."""
    by_origin = Counter(origin for _, origin, _ in reads)
    by_body = Counter((_body_of(step), origin) for step, origin, _ in reads)
    by_line = Counter((line, origin.leaves) for _, origin, line in reads)
    loops = {id(loop): loop for step, _, _ in reads if (loop := innermost_loop(step))}
    busy = {key for key, loop in loops.items() if _computes_arrays(loop)}

    def is_fused(step: Step, origin: Origin, line: Hashable) -> bool:
        if loop := innermost_loop(step):  # A solver reads its tables there, beside the real work.
            return id(loop) in busy and (by_body[_body_of(step), origin] == 1 or origin.unpacks)
        once = by_origin[origin] == 1 or origin.unpacks
        return once and by_line[line, origin.leaves] <= HANDFUL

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
