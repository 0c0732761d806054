"""Combine the results of many draws into one."""

from collections import defaultdict
from dataclasses import replace

from gradharness.cases.schema.case import Case
from gradharness.core.names import CheckName
from gradharness.core.results import FuzzReport, Remark, Result, Status
from gradharness.suite.fuzz.run_draw import LAYOUT_REFUSED

# A check that could not decide one draw has still passed if it decided another.
_PRECEDENCE: tuple[Status, ...] = ("failed", "passed", "inconclusive", "skipped", "not_applicable")


class Tally:
    def __init__(self, dims: list[str]) -> None:
        self.draws = self._undecided = 0
        self._sizes: dict[str, set[int]] = {dim: set() for dim in dims}
        self._layouts: set[str] = set()
        self._dtypes: set[str] = set()
        # For each check and status, the first result that had it.
        self._first_with: dict[CheckName, dict[Status, Result]] = defaultdict(dict)
        self._notes: list[Remark] = []
        self._first: Result | None = None

    def add(self, variant: Case, result: Result) -> None:
        self.draws += 1
        for dim, sizes in self._sizes.items():
            sizes.add(variant.sizes[dim])
        if LAYOUT_REFUSED in result.remarks:
            self._notes = [LAYOUT_REFUSED]
        else:
            self._layouts |= {spec.layout for spec in variant.arrays.values()}
        self._dtypes |= {spec.dtype for spec in variant.arrays.values()}
        self._undecided += result.outcome in {"inconclusive", "skipped"}
        self._first = self._first or result
        # An empty gradient is right whatever the code does, so it does not count as a pass.
        if result.outcome == "failed" or any(
            leaf.gradient and 0 not in leaf.input.shape for leaf in result.leaves
        ):
            for check, status in result.checks.items():
                self._first_with[check].setdefault(status, result)

    def report(self) -> FuzzReport:
        sizes = {dim: sorted(sizes) for dim, sizes in self._sizes.items()}
        layouts, dtypes = sorted(self._layouts), sorted(self._dtypes)
        return FuzzReport(self.draws, sizes, layouts, dtypes, self._undecided)

    def result(self) -> Result:
        assert self._first is not None
        checks = {
            check: min(seen, key=_PRECEDENCE.index) for check, seen in self._first_with.items()
        }
        shown = [(check, self._first_with[check][status]) for check, status in checks.items()]
        remarks = [r for check, draw in shown for r in draw.remarks if r.check == check]
        result = replace(
            self._first,
            kind="fuzz",
            outcome="failed" if "failed" in checks.values() else "passed",
            reason=None,
            checks=checks,
            findings=[f for check, draw in shown for f in draw.findings if f.check == check],
            remarks=list(dict.fromkeys(remarks + self._notes)),
            fuzz=self.report(),
        )
        if result.outcome == "failed" or (checks and "inconclusive" not in checks.values()):
            return result
        if not checks and self._first.outcome == "skipped":
            return replace(result, outcome="skipped", reason=self._first.reason)
        undecided = [r.message for r in result.remarks if r.status == "inconclusive"]
        why = "; ".join(undecided) or self._first.reason or "every gradient was empty"
        reason = f"none of the {self.draws} draws could be decided: {why}"
        return replace(result, outcome="inconclusive", reason=reason)
