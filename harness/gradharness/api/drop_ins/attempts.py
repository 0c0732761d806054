"""Checking a call that was written for the host and for float64, on the device and in float32."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gradharness.api.call_arrays import Call
from gradharness.api.closures import on_device, opened
from gradharness.api.drop_ins.accuracy import Accuracy, run_to
from gradharness.backends import get_backend
from gradharness.backends.protocol import Backend
from gradharness.core.dtypes import is_inexact
from gradharness.core.findings import introduced
from gradharness.core.leaves import Leaf
from gradharness.core.names import GUARDS, CheckName
from gradharness.core.results import Finding, Remark, Result
from gradharness.hooking.recorder import quiet
from gradharness.report.verdict import failed_checks, undecided_checks
from gradharness.run.capture import capture
from gradharness.run.problem import Policy, Problem

_NARROW = {"float64": "float32", "complex128": "complex64"}
_WANTS_THE_HOST = "CPU"  # as in "should be a 1D CPU int64 tensor"; a mix-up says "cpu"
_OF_THE_DEVICE: tuple[CheckName, ...] = ("device", *GUARDS)


def examine(
    backend: Backend,
    f: Callable[..., Any],
    args: Sequence[Any],
    differentiated: Collection[Any],
    policy: Policy,
    accuracy: Accuracy,
) -> Result:
    """Run the checks. If f cannot finish on the device, its numbers are checked on the host."""

    def on(backend: Backend, *, integers_on_host: bool = False) -> Result:
        try:
            problem = _posed(backend, f, args, differentiated, policy, integers_on_host)
        except (TypeError, ValueError) as error:
            return _skipped(backend, str(error).partition(": pass ")[0])
        return _in_both_precisions(problem, accuracy)

    there = on(backend)
    if any(_stops(found, there) and _WANTS_THE_HOST in found.message for found in there.findings):
        again = on(backend, integers_on_host=True)  # as the lengths of sequences must be
        there = there if _stopped(again) else again
    if there.outcome != "skipped" and not _stopped(there):
        return there
    here = there if backend.device == "cpu" else on(get_backend(backend.name, "cpu"))
    if stopped := next((found for found in here.findings if _stops(found, here)), None):
        return _skipped(backend, f"on copies of its inputs, f raises {stopped.message}")
    return here if here.outcome == "skipped" else _joined(there, here)


def _posed(
    backend: Backend,
    f: Callable[..., Any],
    args: Sequence[Any],
    differentiated: Collection[Any],
    policy: Policy,
    integers_on_host: bool,
) -> Problem:
    with quiet():
        call = Call.of(
            backend, opened(f, backend, handles=True), [on_device(a, backend) for a in args], {}
        )
        leaves = capture(call.arrays, backend)
    varying = set(map(id, differentiated))
    given = {id(array) for part in call.args for array in part.arrays}
    leaves = [
        replace(
            leaf,
            grad=id(array) in varying and is_inexact(leaf.dtype),
            state=id(array) not in varying and (leaf.state or id(array) not in given),
            place="host" if integers_on_host and not is_inexact(leaf.dtype) else "device",
        )
        for leaf, array in zip(leaves, call.arrays.arrays, strict=True)
    ]
    if sum(leaf.grad for leaf in leaves) < len(varying) or not varying:
        raise ValueError("not every input is a floating-point array in a plain container")
    function = call.function()
    return Problem(function, function, leaves, policy)


def _in_both_precisions(problem: Problem, accuracy: Accuracy) -> Result:
    """Check in float32 first. Its reference is float64, so a pass there verifies both."""
    if (leaves := _narrowed(problem.leaves)) is None:
        return run_to(accuracy, problem)
    narrow = run_to(accuracy, replace(problem, leaves=leaves))
    is_right = narrow.outcome != "skipped" and not undecided_checks(narrow)
    if is_right and set(failed_checks(narrow)) <= set(_OF_THE_DEVICE):
        return narrow
    wide = run_to(accuracy, problem)
    if wide.outcome == "skipped" or _stopped(wide):
        return wide
    own = [found for found in narrow.findings if found.check not in failed_checks(wide)]
    # The test may hold float64 arrays that we cannot reach, so a forward pass may refuse float32.
    refusals = [found for found in own if _stops(found, narrow) and found.phase == "forward"]
    doubts = [found.message for found in refusals] or [narrow.reason or ""]
    notes = [Remark("gradient", "note", f"not verified in float32: {d}") for d in doubts if d]
    extra = [introduced("in float32,", found) for found in own if found not in refusals]
    return with_findings(replace(wide, remarks=[*wide.remarks, *notes]), extra)


def _narrowed(leaves: Sequence[Leaf]) -> list[Leaf] | None:
    """Return the leaves in float32, or None if none is wider, or float32 cannot hold them."""
    if not any(leaf.grad and leaf.dtype in _NARROW for leaf in leaves):
        return None

    def narrowed(leaf: Leaf) -> Leaf:
        dtype = _NARROW[leaf.dtype]
        return replace(leaf, dtype=dtype, value=leaf.value.astype(dtype))

    with suppress(FloatingPointError), np.errstate(over="raise", under="raise", invalid="ignore"):
        return [narrowed(leaf) if leaf.dtype in _NARROW else leaf for leaf in leaves]
    return None


def _stops(found: Finding, result: Result) -> bool:
    return bool(found.exception) and result.checks.get("value") == "skipped"


def _stopped(result: Result) -> bool:
    return any(_stops(found, result) for found in result.findings)


def _joined(there: Result, here: Result) -> Result:
    """Return the host's result, with what the device showed before f stopped."""
    if there.outcome == "skipped":
        note = Remark("device", "note", f"checked on the host, as {there.reason}")
        return replace(here, remarks=[*here.remarks, note])
    found = [replace(f, check="device") if f.check == "error" else f for f in there.findings]
    checks = here.checks | {check: there.checks[check] for check in _OF_THE_DEVICE}
    note = Remark("gradient", "note", "f stopped on the device, so this was checked on the host")
    remarks = [r for r in here.remarks if r.check not in _OF_THE_DEVICE]
    result = replace(
        there,
        outcome=here.outcome,
        reason=here.reason,
        checks=checks,
        findings=here.findings,
        remarks=[*remarks, note],
    )
    return with_findings(result, [f for f in found if f.check in _OF_THE_DEVICE])


def with_findings(result: Result, findings: Sequence[Finding]) -> Result:
    if not findings:
        return result
    checks = result.checks.copy()
    checks.update((found.check, "failed") for found in findings)
    return replace(result, outcome="failed", checks=checks, findings=[*result.findings, *findings])


def _skipped(backend: Backend, reason: str) -> Result:
    return Result(backend=backend.name, device=backend.device, outcome="skipped", reason=reason)
