"""The checks. Each takes a `Trial`, names no backend, and yields findings and remarks."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

from gradharness.checks import errors, guarded, preservation, scaling
from gradharness.names import CheckName
from gradharness.results import Finding, Remark
from gradharness.trial import Trial

Check: TypeAlias = Callable[[Trial], Iterable[Finding | Remark]]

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
}
