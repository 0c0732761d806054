"""The checks. Each takes a `Trial`, names no backend, and yields findings and remarks."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from gradharness.checks import (
    batched,
    compiled,
    errors,
    finite,
    forward_mode,
    gradient,
    guarded,
    layout,
    mutation,
    preservation,
    repeatable,
    scaling,
    second_order,
    value,
)
from gradharness.checks.shared.branches import finished_branches
from gradharness.core.findings import introduced
from gradharness.core.names import CheckName
from gradharness.core.results import Finding, Remark
from gradharness.run.trial import Trial

Check: TypeAlias = Callable[[Trial], Iterable[Finding | Remark]]


def _numeric(check: Check) -> Check:
    """NaN and overflow are everyday values here, which NumPy need not warn of."""

    def silent(trial: Trial) -> Iterator[Finding | Remark]:
        with np.errstate(all="ignore"):
            reports = list(check(trial))
        yield from reports

    return silent


def _in_every_branch(check: Check) -> Check:
    """For a check that judges what the guarded run saw, and makes no run of its own."""

    def everywhere(trial: Trial) -> Iterator[Finding | Remark]:
        failed = False
        for report in check(trial):  # One by one, since it raises at last if the run did.
            failed |= isinstance(report, Finding)
            yield report
        for how, branch in () if failed else finished_branches(trial).items():
            if found := [introduced(how, r) for r in check(branch) if isinstance(r, Finding)]:
                yield from found
                return

    return everywhere


CHECKS: dict[CheckName, Check] = {
    "error": errors.error,
    "device": _in_every_branch(preservation.device),
    "shape": _in_every_branch(partial(preservation.preserved, "shape")),
    "dtype": _in_every_branch(partial(preservation.preserved, "dtype")),
    "structure": _in_every_branch(preservation.structure),
    "scalar_index": _in_every_branch(partial(guarded.within_allowance, "scalar_index")),
    "host_read": _in_every_branch(guarded.host_read),
    "transfer": _in_every_branch(partial(guarded.within_allowance, "transfer")),
    "scaling": scaling.scaling,
    "value": _numeric(value.value),
    "finite": _numeric(finite.finite),
    "gradient": _numeric(gradient.gradient),
    "mutation": _numeric(mutation.mutation),
    "layout": _numeric(layout.layout),
    "repeatable": _numeric(repeatable.repeatable),
    "forward_mode": _numeric(forward_mode.forward_mode),
    "second_order": _numeric(second_order.second_order),
    "compiled": _numeric(compiled.compiled),
    "batched": _numeric(batched.batched),
}
