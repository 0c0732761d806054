"""Problems whose rules are, by design, not the derivative of their forward pass."""

from dataclasses import replace
from typing import Any

from gradharness.backends.protocol import Arrays
from gradharness.run.problem import Function, Problem


def by_design(problem: Problem, derivative_of: Function | None, loss: Function | None) -> Problem:
    """Hold the gradient to these, if given. The value is still held to the problem's reference."""
    if derivative_of:
        problem = replace(problem, reference=derivative_of, value_reference=problem.reference)
    return _with_added_loss(problem, loss) if loss else problem


def _with_added_loss(problem: Problem, loss: Function) -> Problem:
    """Expect the gradient of `loss` on top of that of f, whatever the cotangent is.

    The loss becomes one more output, which is zero in f itself and always gets a cotangent of 1.
    """
    first = next(index for index, leaf in enumerate(problem.leaves) if leaf.grad)

    def extended(f: Function, extra: Function | None) -> Function:
        xp = f.backend.xp

        def call(arrays: Arrays) -> tuple[Any, Any]:
            zero = xp.sum(xp.abs(xp.reshape(arrays[first], (-1,))[:0]))
            added = sum((xp.sum(term) for term in extra(arrays)), zero) if extra else zero
            return f.call(arrays), added

        return Function(f.backend, call, f.site)

    subject, for_value = (
        extended(problem.subject, None),
        problem.value_reference or problem.reference,
    )
    return replace(
        problem,
        subject=subject,
        reference=extended(problem.reference, loss),
        value_reference=subject if for_value is problem.subject else extended(for_value, None),
        policy=replace(problem.policy, added_loss=True),
    )
