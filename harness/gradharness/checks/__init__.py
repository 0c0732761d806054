"""The checks. Each takes a `Trial`, names no backend, and yields findings and remarks."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeAlias

import numpy as np

from gradharness.checks import errors, finite, gradient, guarded, preservation, scaling, value
from gradharness.names import CheckName
from gradharness.results import Finding, Remark
from gradharness.trial import Trial

Check: TypeAlias = Callable[[Trial], Iterable[Finding | Remark]]


def _numeric(check: Check) -> Check:
    """NaN and overflow are everyday values here, which NumPy need not warn of."""

    def silent(trial: Trial) -> Iterator[Finding | Remark]:
        with np.errstate(all="ignore"):
            reports = list(check(trial))
        yield from reports

    return silent


CHECKS: dict[CheckName, Check] = {
    "error": errors.error,
    "device": preservation.device,
    "shape": partial(preservation.preserved, "shape"),
    "dtype": partial(preservation.preserved, "dtype"),
    "structure": preservation.structure,
    "scalar_index": partial(guarded.within_allowance, "scalar_index"),
    "host_read": guarded.host_read,
    "transfer": partial(guarded.within_allowance, "transfer"),
    "scaling": scaling.scaling,
    "value": _numeric(value.value),
    "finite": _numeric(finite.finite),
    "gradient": _numeric(gradient.gradient),
}
