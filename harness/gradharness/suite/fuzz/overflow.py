"""Telling a function that overflows at a large input from a derivative that does."""

from gradharness.backends.protocol import Arrays
from gradharness.core.errors import Unsupported
from gradharness.run.observe import RunFailed, call_on_arrays
from gradharness.run.problem import Function, Problem


def overflows(problem: Problem) -> bool:
    """Return whether a step of the forward pass gives an infinity, even if the result is finite.

    The reference is asked too, in the same dtypes, since CuPy does not say.
    """
    functions = dict.fromkeys([problem.subject, problem.reference])
    return any(_overflows(function, problem) for function in functions)


def _overflows(function: Function, problem: Problem) -> bool:
    backend = function.backend

    def run(arrays: Arrays) -> None:
        with backend.raising_on_overflow():
            function(arrays)

    try:
        call_on_arrays(backend, problem.leaves, problem.policy.seed, run, "forward")
    except RunFailed as failure:
        return isinstance(failure.error, FloatingPointError)
    except Unsupported:
        pass
    return False
