"""Results laid out as cases by backends."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar, get_args

from gradharness.core.names import BACKENDS
from gradharness.core.results import NOWHERE, CaseInfo, Kind, Result, Run
from gradharness.report.verdict import failed_checks, fails_run, item_name, severity

K = TypeVar("K", bound=Hashable)


class Column(NamedTuple):
    backend: str
    device: str
    machine: int | None  # None unless several machines ran the same item on this device


class Row(NamedTuple):
    case: CaseInfo
    cells: dict[Column, list[Result]]  # each with the example first, then fuzzing, then the bugs

    @property
    def folder(self) -> str:
        return PurePosixPath(self.case.file).parent.as_posix()

    @property
    def results(self) -> list[Result]:
        return [result for cell in self.cells.values() for result in cell]

    def backends_disagree(self) -> bool:
        items = grouped(_decided(self.results), lambda result: (result.kind, result.bug))
        return any(
            _passes(a) != _passes(b) and a.backend != b.backend
            for results in items.values()
            for a in results
            for b in results
        )

    def device_disagreements(self) -> list[list[Result]]:
        """Return the results of each item on which `sim` and `cuda` differ."""
        guarded = (result for result in _decided(self.results) if result.device in ("sim", "cuda"))
        return [
            results
            for results in grouped(guarded, item_name).values()
            if len({result.device for result in results}) > 1
            and len({(_passes(result), *failed_checks(result)) for result in results}) > 1
        ]


class Matrix(NamedTuple):
    columns: list[Column]
    rows: list[Row]  # by folder, file and line


def lay_out(run: Run) -> Matrix:
    column_of = _columns(run.results)
    rows = []
    for name, results in grouped(run.results, case_name).items():
        file = results[0].id.partition("::")[0] if "::" in results[0].id else ""
        case = run.cases.get(name) or CaseInfo(name=name, title="", file=file, line=1, text="")
        in_order = sorted(results, key=lambda r: (get_args(Kind).index(r.kind), severity(r)))
        rows.append(Row(case, grouped(in_order, column_of)))
    rows.sort(key=lambda row: (row.folder, row.case.file, row.case.line, row.case.name))
    return Matrix(sorted({column for row in rows for column in row.cells}, key=_position), rows)


def shown_result(cell: list[Result]) -> Result:
    """Return the result that a cell shows: the worst, but never a pass for a skipped example."""
    worst = min(cell, key=severity)
    return cell[0] if worst.outcome == "passed" else worst


def address(result: Result) -> str:
    """Return the result's name in a URL, which is the same from run to run."""
    machine = f"@{result.machine + 1}" if result.machine else ""
    return f"{item_name(result)}@{result.device}{machine}"


def failing(results: Iterable[Result]) -> list[Result]:
    return list(filter(fails_run, results))


def _columns(results: list[Result]) -> Callable[[Result], Column]:
    """Return a function that gives each result its column."""
    placed = [result for result in results if result.device != NOWHERE]
    on_machine = {(result.backend, result.machine): result for result in placed}
    anywhere = {result.backend: result for result in placed}
    run_twice = {
        (same_item[0].backend, same_item[0].device)
        for same_item in grouped(placed, lambda r: (item_name(r), r.device)).values()
        if len({r.machine for r in same_item}) > 1
    }

    def column_of(result: Result) -> Column:
        backend = result.backend
        if result.device == NOWHERE:  # Put it in a column of its backend, if there is one.
            result = on_machine.get((backend, result.machine)) or anywhere.get(backend, result)
        device, machine = result.device, result.machine
        return Column(backend, device, machine if (backend, device) in run_twice else None)

    return column_of


def _position(column: Column) -> tuple[int, str, bool, str, int]:
    backend, device, machine = column
    rank = BACKENDS.index(backend) if backend in BACKENDS else len(BACKENDS)
    return rank, backend, device != "sim", device, machine or 0


def case_name(result: Result) -> str:
    return result.case or item_name(result).rsplit("[", 1)[0]


def _decided(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.outcome not in ("skipped", "inconclusive")]


def _passes(result: Result) -> bool:
    return result.outcome in ("passed", "fixed")


def grouped(results: Iterable[Result], key: Callable[[Result], K]) -> dict[K, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)
