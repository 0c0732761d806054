"""Telling a fixed handful of element reads in a compiled program from a walk over the array.

XLA fuses such reads into their neighbours, so they cost no kernel. A walk repeats one instruction.
"""

import dis
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from traceback import walk_stack

from gradharness.backends.jax import _private
from gradharness.backends.jax.jaxprs import Step
from gradharness.backends.jax.stack_frames import module_of
from gradharness.core.source_lines import is_users

HANDFUL = 16  # reads at one line
_OUR_TRACES = ("gradharness.backends.jax.staging", "gradharness.run.")  # which users do not make
_LOOPS = ("scan", "while")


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
    return [
        origin is not None
        and (by_origin[origin] == 1 or isinstance(origin, tuple))
        and by_line[line] <= HANDFUL
        and not any(equation.primitive.name in _LOOPS for equation in step.outwards)
        for step, origin, line in reads
    ]
