"""Naming the part of f that a finding comes from, by checking each part alone.

A part is a call that f made, with the arguments that it met. The hand-written rules come first. If
they are all right, the search goes down through the modules to a built-in operation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gradharness.backends import using
from gradharness.backends.inspection import Part
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.core.errors import Unsupported
from gradharness.core.findings import located
from gradharness.core.names import GUARDS, CheckName
from gradharness.core.results import Finding, Remark, Report
from gradharness.core.source_lines import Site, definition_site
from gradharness.core.trees import flatten
from gradharness.run.capture import capture
from gradharness.run.observe import Observation, RunFailed
from gradharness.run.problem import Expectation, Function, Problem
from gradharness.run.trial import Trial

RunCheck: TypeAlias = Callable[[CheckName, NumericTrial], Sequence[Report]]
# Writes a case in which the part fails this check by itself, and returns the file.
WriteCase: TypeAlias = Callable[[Part, Problem, CheckName], Path | None]

_SEEN_AT_THEIR_LINE = (
    *("error", "device", "shape", "dtype", "structure", "memory", "overflow", "sync", "scaling"),
    *GUARDS,
)
# A part that passes one of these alone is right. For the rest, how f calls it matters too.
_CLEARS: tuple[CheckName, ...] = ("gradient", "finite", "linearity")
_MOST_PARTS, _MOST_NAMED = 400, 8


class _Cause(NamedTuple):
    site: Site | None
    lines: Sequence[str] = ()  # what to add to the first finding
    name: str | None = None  # of a part that fails alone


@dataclass(frozen=True)
class _Judged:
    part: Part
    trial: NumericTrial | None = None
    fault: Finding | None = None
    is_right: bool = False

    @property
    def site(self) -> Site | None:
        """The line of a rule, of a module's `forward`, or of the call of an operation."""
        rules = self.trial.recorder.rule_sites if self.trial and self.part.kind == "rule" else ()
        module = definition_site(self.part.f) if self.part.kind == "module" else None
        return next(iter(rules), module or self.part.site)


def with_culprit(
    trial: NumericTrial, reports: Sequence[Report], run_check: RunCheck, write: WriteCase | None
) -> list[Report]:
    """Return one check's reports, with each finding that has no line moved to its cause."""
    homeless = [r for r in reports if isinstance(r, Finding) and _lacks_a_line(trial, r)]
    if not homeless:
        return list(reports)
    site, lines, name = _Search(homeless[0].check, run_check, write).cause(trial)

    def moved(found: Finding) -> Finding:
        if found is homeless[0]:
            found = replace(found, message="\n".join([found.message, *lines]))
        return replace(located(found, site) if site else found, culprit=name)

    return [moved(r) if isinstance(r, Finding) and r in homeless else r for r in reports]


def _lacks_a_line(trial: Trial, found: Finding) -> bool:
    of_derivative = found.phase == "backward" or found.check == "second_order"
    at_f = (found.file, found.line) == (trial.problem.subject.site or (None, None))
    return of_derivative and at_f and not found.culprit and found.check not in _SEEN_AT_THEIR_LINE


@dataclass(frozen=True)
class _Search:
    check: CheckName
    run_check: RunCheck
    write: WriteCase | None

    def cause(self, trial: NumericTrial) -> _Cause:
        sites, compiled = trial.recorder.rule_sites, trial.recorder.compiled_rules
        sole = sites[0] if len(sites) == 1 and not compiled else None
        on_mesh = trial.problem.ranks or any(leaf.sharding for leaf in trial.problem.leaves)
        searches = trial.policy.names_culprit and not on_mesh
        searches &= isinstance(trial.outcome, Observation)
        searches &= self.check in _CLEARS or (trial.ran_rules and not sole)
        calls = _parts(trial, trial.backend.inspector.rule_calls) if searches else []
        judged = list(self._judged(trial, calls))
        if guilty := [one for one in judged if one.fault]:
            accusation = self._accusation(guilty, is_all_of_f=len(calls) == 1)
            return _Cause(guilty[0].site, accusation, guilty[0].part.name)

        cleared = {one.site for one in judged} - {one.site for one in judged if not one.is_right}
        if self.check not in _CLEARS or len(calls) > _MOST_PARTS:
            cleared = set()
        if suspects := [*compiled, *(_short(site) for site in sites if site not in cleared)]:
            named = f"hand-written rules that ran: {', '.join(suspects[:_MOST_NAMED])}"
            return _Cause(sole, [] if sole else [named])
        lines = ["each hand-written rule is right by itself"] if sites else []
        if searches and (step := self._innermost_wrong_step(trial)):
            return _Cause(
                step.site, [*self._accusation([step], is_all_of_f=False), *lines], step.part.name
            )
        return _Cause(None, lines)

    def _innermost_wrong_step(self, trial: NumericTrial, outer: str = "") -> _Judged | None:
        steps = _parts(trial, trial.backend.inspector.steps)
        wrong = next((one for one in self._judged(trial, steps) if one.fault), None)
        if wrong is None or wrong.trial is None:
            return None
        path = ".".join(filter(None, [outer, wrong.part.place]))
        inner = wrong.part.kind == "module" and self._innermost_wrong_step(wrong.trial, path)
        return inner or replace(wrong, part=replace(wrong.part, place=path or None))

    def _judged(self, whole: Trial, parts: Sequence[Part]) -> Iterator[_Judged]:
        """Check each part alone, apart from further calls of one that is known to be wrong."""
        wrong: set[str] = set()
        for part in (part for part in parts[:_MOST_PARTS] if part.name not in wrong):
            try:
                trial = NumericTrial(_problem_of(part, whole))
            except (ValueError, Unsupported):  # It met an array that cannot be copied.
                yield _Judged(part)
                continue
            reports = self.run_check(self.check, trial)
            fault = next((report for report in reports if isinstance(report, Finding)), None)
            sure = all(isinstance(r, Remark) and r.status == "note" for r in reports)
            yield _Judged(part, trial, fault, sure and not trial.reference.caveat)
            wrong |= {part.name} if fault else set()

    def _accusation(self, guilty: Sequence[_Judged], *, is_all_of_f: bool) -> list[str]:
        (first, *others), lines = guilty[:_MOST_NAMED], []
        part, fault = first.part, first.fault
        assert first.trial
        assert fault
        where = f" in {part.place}" if part.place else ""
        call = f", called at {_short(part.site)}" if part.site and part.site != first.site else ""
        name = part.name if part.kind == "rule" else f"the {part.kind} {part.name}"
        verdict = "is wrong" if self.check == "gradient" else f"fails `{self.check}`"
        lines.append(f"{name} {verdict} by itself, on the arguments that it met{where}{call}")
        if part.place or not is_all_of_f:
            lines += [f"  {line}" for line in fault.message.splitlines()]
            case = self.write and self.write(part, first.trial.problem, self.check)
            lines += [f"  as a case of its own: {case}"] if case else []
        lines += [f"the same goes for {one.part.name}, at {_short(one.site)}" for one in others]
        return lines


def _parts(trial: Trial, find: Callable[[FlatFunction, Arrays], list[Part]]) -> list[Part]:
    with suppress(RunFailed, Unsupported):
        return trial.inspect(find, trial.problem.subject, trial.problem.leaves)
    return []


def _problem_of(part: Part, whole: Trial) -> Problem:
    backend, count = whole.backend, len(part.args)
    names = [*part.arguments, *(f"arg{index}" for index in range(len(part.arguments), count))]
    named = dict(zip(names, part.args, strict=False)) | dict(part.kwargs)
    flat = flatten(named | ({"self": part.f} if part.kind == "module" else {}), backend)
    varying = set(map(id, part.varying))
    with using(backend):
        leaves = [
            replace(leaf, grad=id(array) in varying, place=backend.inspector.place_of(array))
            for leaf, array in zip(capture(flat, backend), flat.arrays, strict=True)
        ]

    def call(arrays: Arrays) -> Any:
        given = flat.rebuild(arrays)
        f = given["self"] if part.kind == "module" else part.f
        return f(*(given[name] for name in names[:count]), **{k: given[k] for k in part.kwargs})

    function = Function(backend, call, part.site)
    policy = replace(whole.policy, expect=Expectation(), added_loss=False)
    return Problem(function, function, leaves, policy)


def _short(site: Site | None) -> str:
    return f"{Path(site.file).name}:{site.line}" if site else "an unknown line"
