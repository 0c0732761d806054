"""The checks that only judge what a guarded run recorded: its gradients' spaces, and its events."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from gradharness.checks.errors import raised
from gradharness.checks.guarded.opt_in_runs import opt_in_runs
from gradharness.core.dtypes import is_inexact
from gradharness.core.findings import introduced, unaudited
from gradharness.core.names import CheckName, GuardName
from gradharness.core.results import Finding, LeafReport, Remark, Report
from gradharness.hooking.cotangent_match import mismatches
from gradharness.run.allowances import judge
from gradharness.run.trial import Trial

_NO_DEVICE = "everything is on the host"


def gradient_space(check: CheckName, trial: Trial) -> Iterator[Report]:
    """Check that gradients, and what rules return, match their inputs in this one respect."""
    if check == "device" and trial.backend.device == "cpu":
        yield Remark(check, "not_applicable", _NO_DEVICE)
    else:
        yield from _in_every_use(partial(_outside_their_space, check), trial)
        yield from _outputs_left_on_host(trial) if check == "device" else ()


def guard_events(guard: GuardName, trial: Trial) -> Iterator[Report]:
    """Check one guard's events against its allowance."""
    if trial.backend.device == "cpu":
        yield Remark(guard, "not_applicable", _NO_DEVICE)
    else:
        yield from _in_every_use(partial(_over_allowance, guard), trial)
        yield from _only_when_transformed(guard, trial)


def _only_when_transformed(guard: GuardName, trial: Trial) -> Iterator[Finding]:
    """Judge the events of the opt-in checks' runs, at the lines where the first run had none."""
    seen = {(event.file, event.line) for event in trial.recorder.events if event.check == guard}
    allowed, site = trial.policy.allow.get(guard, 0), trial.problem.subject.site
    for label, run in opt_in_runs(trial).items():
        events = [e for e in run.events if e.check == guard and (e.file, e.line) not in seen]
        seen.update((event.file, event.line) for event in events)
        reports = judge(events, guard, allowed, site)
        yield from (introduced(label, report) for report in reports if isinstance(report, Finding))


def as_rules_returned(leaves: Sequence[LeafReport], reports: Iterable[Report]) -> list[LeafReport]:
    """Return the leaves with each cotangent that a rule got wrong, as it was before it was mended.

    A rule's input that is no leaf gets a row of its own.
    """
    rows = {leaf.path: leaf for leaf in leaves}
    for found in reports:
        if isinstance(found, Finding) and found.mismatch and found.leaf:
            row = rows.get(found.leaf, found.mismatch)
            rows[found.leaf] = replace(row, path=found.leaf, gradient=found.mismatch.gradient)
    return list(rows.values())


def _in_every_use(check: Callable[[Trial], Iterator[Report]], trial: Trial) -> Iterator[Report]:
    """Judge the first run, and add what those with a frozen input or an unused output add."""
    seen: set[object] = set()
    for report in check(trial):
        seen |= {_place(report)} if isinstance(report, Finding) else set()
        yield report
    trial.require_finished()  # Silence means nothing if the run stopped early.
    for label, partial_use in trial.partial_uses.items():
        found = [r for r in check(partial_use) if isinstance(r, Finding) and _place(r) not in seen]
        seen.update(map(_place, found))
        yield from (introduced(label, one) for one in found)


def _place(found: Finding) -> tuple[object, ...]:
    return found.file, found.line, found.leaf


def _under_its_leaf(report: Report, trial: Trial) -> Report:
    """Rename a rule's input to the leaf that it is: a rule may know `s.inner.w` as `inner.w`."""
    if not isinstance(report, Finding) or report.mismatch is None:
        return report
    name, given = report.mismatch.path, report.mismatch.input
    theirs = _parts(name)

    def shared(path: str) -> int:
        pairs = zip(reversed(_parts(path)), reversed(theirs), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    alike = [
        x for x in trial.problem.leaves if (x.value.shape, x.dtype) == (given.shape, given.dtype)
    ]
    scores = {leaf.path: shared(leaf.path) for leaf in alike if leaf.grad}
    best = [path for path, score in scores.items() if 0 < score == max(scores.values())]
    if name in best or len(best) == 1:
        return replace(report, leaf=name if name in best else best[0])
    taken = any(leaf.path == name for leaf in trial.problem.leaves)
    return replace(report, leaf=f"{name} (the rule's)") if taken else report


def _parts(path: str) -> list[str]:
    return re.findall(r"[^.\[\]']+", path)


def _outside_their_space(check: CheckName, trial: Trial) -> Iterator[Report]:
    yield from raised(check, trial)
    from_rules = [r for r in dict.fromkeys(trial.recorder.rule_reports) if r.check == check]
    yield from (_under_its_leaf(report, trial) for report in from_rules)
    if any(isinstance(report, Finding) for report in from_rules):
        return  # The gradient would only repeat what the rule did to it.
    run, site = trial.observation, trial.problem.subject.site
    for path, gradient in run.gradients.items():
        reports = mismatches(f"the gradient of {path}", path, run.inputs[path], gradient.info, site)
        yield from (report for report in reports if report.check == check)


def _outputs_left_on_host(trial: Trial) -> Iterator[Finding]:
    """Yield each output that is on the host, although no input was and nothing was sent there."""
    recorder, run = trial.recorder, trial.observation
    copied = any(e.check == "transfer" or "host" in e.operation for e in recorder.events)
    on_host = [leaf for leaf in trial.problem.leaves if leaf.place == "host"]
    if recorder.sent_to_host or copied or any(is_inexact(leaf.dtype) for leaf in on_host):
        return
    for output in run.outputs:
        # The lengths of sequences are kept on the host by design.
        is_lengths = not is_inexact(output.info.dtype) and (on_host or "batch_sizes" in output.path)
        if output.info.device == "cpu" and output.info.committed and not is_lengths:
            message = f"{output.path} is {output.info}, but every input is on the device"
            yield trial.finding("device", "forward", message)


def _over_allowance(guard: GuardName, trial: Trial) -> Iterator[Report]:
    yield from raised(guard, trial)
    if guard == "host_read" and trial.recorder.unaudited:
        yield unaudited(trial.recorder.unaudited)
    allowed = trial.policy.allow.get(guard, 0)
    yield from judge(trial.recorder.events, guard, allowed, trial.problem.subject.site)
