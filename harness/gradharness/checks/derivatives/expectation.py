"""Comparing values or gradients with the literals that a case states under `expect`."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gradharness.checks.reference.compare import findings
from gradharness.core.dtypes import HostArray
from gradharness.core.names import CheckName, Phase
from gradharness.core.results import Finding
from gradharness.oracle.comparison import Comparison
from gradharness.oracle.rounding import Values
from gradharness.oracle.thresholds import DIGITS_OF_A_ROUNDED_LITERAL
from gradharness.run.trial import Trial


def against_expectation(
    trial: Trial,
    check: CheckName,
    found: Values,
    expected: Values,
    compare: Callable[[Values, Values], Comparison],
) -> Iterator[Finding]:
    phase: Phase = "forward" if check == "value" else "backward"
    what, comparable = f"the {check} of", {}
    for path, right in expected.items():
        if path not in found:
            known = ", ".join(found) or "nothing"
            yield trial.finding(check, phase, f"`expect` names {path}, but there is only {known}")
        elif found[path].shape != right.shape:
            shapes = list(found[path].shape), list(right.shape)
            message = f"{what} {path} has shape {shapes[0]}, but `expect` has shape {shapes[1]}"
            yield trial.finding(check, phase, message)
        else:
            comparable[path] = right
    if not comparable:
        return
    right_to_digits = {p: _refined(right, found[p], trial) for p, right in comparable.items()}
    comparison = compare({path: found[path] for path in comparable}, right_to_digits)
    mismatches = [replace(m, right=comparable[m.path]) for m in comparison.mismatches]
    yield from findings(trial, check, phase, mismatches, what, "`expect` says")


def _refined(literal: HostArray, found: HostArray, trial: Trial) -> HostArray:
    """Return `found` where it rounds to the literal, as to 2.8625e-20. 0.25 and 12345 are exact."""
    if literal.dtype.kind != "f" or trial.policy.tolerance.rtol is not None:
        return literal
    half_digit = np.vectorize(_half_of_last_digit, otypes=[float])(literal)
    return np.where(np.abs(found - literal) <= half_digit, found, literal)


def _half_of_last_digit(number: float) -> float:
    if not np.isfinite(number) or float(number).is_integer():
        return 0.0
    digits, _, exponent = np.format_float_scientific(abs(number)).replace(".", "").partition("e")
    rounded = len(digits) >= DIGITS_OF_A_ROUNDED_LITERAL
    return 0.5 * 10.0 ** (int(exponent) + 1 - len(digits)) if rounded else 0.0
