"""The matrix as an HTML table, readable without scripts."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from urllib.parse import quote

from markupsafe import Markup

from gradharness.core.results import CALL_KINDS, NOWHERE, Result
from gradharness.report.baseline import KINDS, Change
from gradharness.report.markup import badge, tag
from gradharness.report.matrix import Column, Matrix, Row, address, failing, shown_result
from gradharness.report.verdict import MARKS, counted, failed_checks, newly_failed_checks

DEVICES = {"sim": "simulated", "cuda": "cuda GPU", "cpu": "cpu, no guards", NOWHERE: "not run"}
_BLOCK_ROWS = 25  # In a long report, the browser lays out only the blocks in view.


def link_to(result: Result) -> str:
    return "#result=" + quote(address(result), safe="@[]", errors="backslashreplace")


def render_table(matrix: Matrix, changes: Mapping[str, Change]) -> Markup:
    """Render the matrix. The keys of `changes` are the results' addresses."""
    head = tag("tr", tag("th", _noun(matrix.rows), scope="col"), map(_heading, matrix.columns))
    folders = [
        _folder(folder, list(rows), matrix.columns, changes)
        for folder, rows in groupby(matrix.rows, lambda row: row.folder)
    ]
    return tag(
        "table",
        tag("thead", head),
        folders,
        id="matrix",
        aria_label="Cases by backend",
        style=f"--columns: {len(matrix.columns)}",
    )


def _noun(rows: list[Row]) -> str:
    return "test" if rows and all(row.results[0].kind in CALL_KINDS for row in rows) else "case"


def _heading(column: Column) -> Markup:
    machine = None if column.machine is None else f"#{column.machine + 1}"
    device = tag("small", DEVICES.get(column.device, column.device), machine)
    return tag("th", column.backend, device, scope="col")


def _folder(
    folder: str, rows: list[Row], columns: list[Column], changes: Mapping[str, Change]
) -> Iterator[Markup]:
    broken = sum(bool(failing(row.results)) for row in rows)
    heading = tag(
        "th",
        f"{folder}/",
        tag("small", counted(len(rows), _noun(rows))),
        badge("failed", f"{broken:,} failing") if broken else None,
        colspan=len(columns) + 1,
    )
    yield tag("tbody.folder", tag("tr", heading))
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        lines = (_row(row, columns, changes) for row in block)
        yield tag("tbody.block", lines, style=f"--rows: {len(block)}")


def _row(row: Row, columns: list[Column], changes: Mapping[str, Change]) -> Markup:
    flag = tag("span.flag", "sim ≠ cuda") if row.device_disagreements() else None
    title = tag("small", row.case.title, title=row.case.title) if row.case.title else None
    cells = (
        tag("td", _cell(row.cells[column], changes) if column in row.cells else None)
        for column in columns
    )
    return tag(
        "tr.case",
        tag("th", row.case.name.removeprefix(f"{row.folder}/"), flag, title, scope="row"),
        cells,
    )


def _cell(results: list[Result], changes: Mapping[str, Change]) -> Markup:
    first = shown_result(results)
    off_gpu = first.device in ("sim", "cpu") and first.outcome != "skipped"
    kinds = {changes[key].kind for key in map(address, results) if key in changes}
    change = next((kind for kind in KINDS if kind in kinds), None)
    checks = ", ".join(newly_failed_checks(first) or failed_checks(first))
    return tag(
        f"a.cell.{first.outcome}{'.off-gpu' * off_gpu}",
        tag("b", f"{MARKS[first.outcome]} {first.outcome}"),
        tag("i", first.device) if off_gpu else None,
        tag("small.checks", checks) if checks else None,
        tag("small", _other_marks(results))
        if len(results) > 1 or first.kind in ("fuzz", "bug")
        else None,
        tag(f"span.flag.is-{change}", change) if change else None,
        href=link_to(first),
        title=first.reason if first.outcome != "passed" else None,
    )


def _other_marks(results: list[Result]) -> Iterator[Markup]:
    """Yield the outcome marks of the items that the cell's first line does not show."""
    first = shown_result(results)
    if all(result.outcome == "skipped" for result in results):
        return
    for kind, group in groupby(results, lambda result: result.kind):
        marks = [MARKS[result.outcome] for result in group]
        if kind != "example" or first.kind != "example":
            tally = (
                f"{mark}{n if (n := marks.count(mark)) > 1 else ''}"
                for mark in MARKS.values()
                if mark in marks
            )
            yield tag("span", "bugs" if kind == "bug" and len(marks) > 1 else kind, tally)
