"""The table of checks, and the loop that turns a `Problem` into a `Result`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradharness.checks import errors, variants
from gradharness.checks.culprit import WriteCase, with_culprit
from gradharness.checks.derivatives.finite import finite
from gradharness.checks.derivatives.forward_mode import forward_mode
from gradharness.checks.derivatives.gradient import gradient, verdict_by_leaf
from gradharness.checks.derivatives.second_order import second_order
from gradharness.checks.derivatives.value import value
from gradharness.checks.guarded.memory import memory
from gradharness.checks.guarded.mutation import mutation
from gradharness.checks.guarded.overflow import overflow
from gradharness.checks.guarded.recorded import as_rules_returned, gradient_space, guard_events
from gradharness.checks.guarded.scaling import scaling
from gradharness.checks.guarded.sync import sync
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.sharding import sharding
from gradharness.core.errors import HarnessError, Unsupported
from gradharness.core.findings import error_result
from gradharness.core.leaves import Leaf
from gradharness.core.names import CHECK_NAMES, OPT_IN, CheckName
from gradharness.core.results import (
    ArrayInfo,
    Finding,
    LeafReport,
    Outcome,
    Remark,
    Report,
    Result,
    Status,
)
from gradharness.run.allowances import tally
from gradharness.run.observe import Observation, RunFailed
from gradharness.run.own_faults import responds
from gradharness.run.problem import Problem
from gradharness.run.progress import now_checking, showing_progress

CHECKS: dict[CheckName, Callable[[NumericTrial], Iterable[Report]]] = {
    "error": partial(errors.raised, "error"),
    "device": partial(gradient_space, "device"),
    "shape": partial(gradient_space, "shape"),
    "dtype": partial(gradient_space, "dtype"),
    "structure": partial(gradient_space, "structure"),
    "scalar_index": partial(guard_events, "scalar_index"),
    "host_read": partial(guard_events, "host_read"),
    "transfer": partial(guard_events, "transfer"),
    "scaling": scaling,
    "value": value,
    "finite": finite,
    "gradient": gradient,
    "linearity": variants.linearity,
    "mutation": mutation,
    "memory": memory,
    "layout": variants.layout,
    "repeatable": variants.repeatable,
    "training": variants.in_training,
    "sharding": sharding,
    "forward_mode": forward_mode,
    "second_order": second_order,
    "compiled": partial(variants.check_variants, "compiled"),
    "batched": partial(variants.check_variants, "batched"),
    "autocast": partial(variants.check_variants, "autocast"),
    "second_device": partial(variants.check_variants, "second_device"),
    "sync": sync,
    "overflow": overflow,
}


# With no backward pass, these have nothing to look at.
_OF_THE_BACKWARD_PASS = ("finite", "linearity", "training", "layout", "sharding", "scaling")
_BROKEN_GPU = (
    "a kernel of f, or one that ran before it, has left the GPU unusable for this process\n"
    "an index out of range is the usual cause, and on `sim` that raises at its line"
)


def run(
    problem: Problem,
    only: Collection[CheckName] = CHECK_NAMES,
    write_case: WriteCase | None = None,
) -> Result:
    """Run the problem's checks. `only` narrows them, though never so as to hide an exception."""

    def run_on(leaves: Sequence[Leaf]) -> Result:
        return _run(replace(problem, leaves=leaves), only, write_case)

    backend = problem.subject.backend
    try:
        with showing_progress():
            return backend.with_leaves_at_hand(run_on, problem.leaves)
    except Exception as error:
        is_clear = isinstance(error, HarnessError) or "out of memory" in str(error).lower()
        if is_clear or backend.device != "cuda" or responds(backend):
            raise
        # A kernel's fault is raised by whatever uses the GPU next, which is mostly the harness.
        cause = str(error).strip().partition("\n")[0]
        message = f"{type(error).__name__}: {cause}\n{_BROKEN_GPU}"
        return error_result(backend.name, backend.device, message, problem.subject.site)


def _run(problem: Problem, only: Collection[CheckName], write_case: WriteCase | None) -> Result:
    backend, policy = problem.subject.backend, problem.policy
    try:
        trial = NumericTrial(problem)
    except Unsupported as limit:
        return Result(
            backend=backend.name, device=backend.device, outcome="skipped", reason=str(limit)
        )

    finished = isinstance(trial.outcome, Observation)
    with np.errstate(all="ignore"):  # NaN and overflow are everyday values here.
        reports = {
            name: with_culprit(trial, _reports(name, trial), _reports, write_case)
            for name in CHECKS
            if (name in only or not finished) and (name in policy.checks or name not in OPT_IN)
        }
    checks = {name: _status(said) for name, said in reports.items()}
    everything = [report for said in reports.values() for report in said]
    remarks = [report for report in everything if isinstance(report, Remark)]
    return Result(
        backend=backend.name,
        device=backend.device,
        outcome=_outcome(checks.values(), finished),
        reason="; ".join(r.message for r in remarks if r.status == "inconclusive") or None,
        checks=checks,
        findings=[report for report in everything if isinstance(report, Finding)],
        remarks=remarks,
        leaves=as_rules_returned(_leaf_reports(trial, reports.get("gradient")), everything),
        events=tally(trial.recorder.events),
        audit=trial.recorder.audit,
    )


def _reports(name: CheckName, trial: NumericTrial) -> list[Report]:
    if name in trial.policy.skip:
        return [Remark(name, "skipped", trial.policy.skip[name])]
    if trial.policy.forward_only and name in _OF_THE_BACKWARD_PASS:
        return [Remark(name, "skipped", "only forward mode was asked for")]
    now_checking(name)
    reports: list[Report] = []
    try:
        reports.extend(CHECKS[name](trial))
    except Unsupported as limit:
        reports.append(Remark(name, "not_applicable", str(limit)))
    except RunFailed as failure:
        if failure is trial.outcome:
            reports.append(Remark(name, "skipped", f"the {failure.phase} pass did not finish"))
        else:
            reports.append(errors.as_finding(name, failure, trial))
    if name == "gradient" and not trial.policy.excuse_singular_points:
        # Any other check may have nothing to do, but without this one nothing is verified.
        return [
            replace(r, status="inconclusive")
            if isinstance(r, Remark) and r.status == "not_applicable"
            else r
            for r in reports
        ]
    return reports


def _status(reports: Sequence[Report]) -> Status:
    said = {report.status if isinstance(report, Remark) else "failed" for report in reports}
    gravest_first: tuple[Status, ...] = ("failed", "inconclusive", "skipped", "not_applicable")
    return next((status for status in gravest_first if status in said), "passed")


def _outcome(statuses: Collection[Status], finished: bool) -> Outcome:
    if "failed" in statuses or not finished:
        return "failed"
    return "inconclusive" if "inconclusive" in statuses else "passed"


def _leaf_reports(trial: NumericTrial, on_gradient: Sequence[Report] | None) -> list[LeafReport]:
    if isinstance(trial.outcome, RunFailed):
        devices = {"host": "cpu", "device": trial.backend.device}
        return [
            LeafReport(x.path, ArrayInfo(x.value.shape, x.dtype, devices[x.place]), None)
            for x in trial.problem.leaves
        ]
    gradients, verdicts = trial.outcome.gradients, verdict_by_leaf(trial, on_gradient)
    return [
        LeafReport(
            path, info, gradients[path].info if path in gradients else None, verdicts.get(path)
        )
        for path, info in trial.outcome.inputs.items()
    ]
