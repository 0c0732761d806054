"""The report as one HTML file. Python renders the matrix and overview, and scripts the details."""

import base64
import gzip
import hashlib
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import get_args

from markupsafe import Markup

from gradharness.core.names import BACKENDS
from gradharness.core.results import Kind, Result, Run
from gradharness.report.advice import ADVICE
from gradharness.report.baseline import Change, Comparison, new_findings
from gradharness.report.lines import by_line, is_new
from gradharness.report.markup import tag
from gradharness.report.matrix import Matrix, Row, address, lay_out
from gradharness.report.overview import render_header, render_overview
from gradharness.report.storage import to_plain
from gradharness.report.table import render_table
from gradharness.report.verdict import MARKS, failed_checks, fails_run, item_name, verdict_of

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("dom.js", "charts.js", "detail.js", "filters.js", "lines.js", "main.js")
_MANY_CASES = 100  # Beyond this, the browser lays out only the rows in view.
_FLAGS = {
    "failing": "Failing",
    "disagree": "Backends disagree",
    "devices": "sim ≠ cuda",
    "changed": "Changed",
}


def render_page(run: Run, comparison: Comparison | None) -> str:
    matrix, verdict = lay_out(run), verdict_of(run)
    present = [c for c in comparison.changes if c.kind != "gone"] if comparison else []
    changes = {address(change.result): change for change in present}
    data = {
        "rows": _rows(matrix, changes),
        "advice": {
            topic: {"cause": advice.cause} | {kind: advice.way_out(kind) for kind in get_args(Kind)}
            for topic, advice in ADVICE.items()
        },
        "lines": _lines(run),
        "marks": MARKS,
        "seed": str(run.environment.seed or ""),
        "upgrades": list(_upgrades(comparison)) if comparison else [],
    }
    script = "".join(map(_asset, _SCRIPTS))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_policy(script)),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{verdict.headline} · gradharness"),
        tag("style", Markup(_asset("report.css"))),
    )
    cases = tag(
        "section",
        tag("p.reason", id="missing", role="alert", hidden=""),
        _filters(run, has_baseline=comparison is not None),
        tag("div.scroller", render_table(matrix, changes)),
        tag("ol", id="lines", aria_label="Findings by line", hidden=""),
        tag("p", "Nothing matches.", id="nothing", hidden=""),
        id="cases",
    )
    body = tag(
        "body.long" if len(matrix.rows) > _MANY_CASES else "body",
        render_header(run, verdict, comparison),
        tag(
            "main.crowded" if len(matrix.columns) > len(BACKENDS) else "main",
            render_overview(run, matrix, comparison, changes),
            cases,
        ),
        tag("aside", id="detail", aria_label="Result", tabindex=-1, hidden=""),
        tag("script", _packed(data), id="data", type="application/gzip"),
        tag("script", Markup(script), type="module"),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _policy(script: str) -> str:
    """Return a Content-Security-Policy that forbids every request, and any script but ours."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = f"img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"default-src 'none'; {allowed}"


def _filters(run: Run, has_baseline: bool) -> Markup:
    devices = {(result.backend, result.device) for result in run.results}
    useful = {
        "changed": has_baseline,
        "devices": any((backend, "sim") in devices for backend, d in devices if d == "cuda"),
    }
    return tag(
        "form",
        tag(
            "span.views",
            (
                tag("label", tag("input", type="radio", name="view", value=view), label)
                for view, label in (("matrix", "Matrix"), ("lines", "By line"))
            ),
            role="radiogroup",
            aria_label="View",
        ),
        tag("input", type="search", name="q", placeholder="Search", aria_label="Search"),
        (
            tag("label", tag("input", type="checkbox", name=flag), label)
            for flag, label in _FLAGS.items()
            if useful.get(flag, True)
        ),
        (
            tag(
                "select", tag("option", f"Any {name}", value=""), name=name, aria_label=name.title()
            )
            for name in ("backend", "outcome", "check", "tag")
        ),
        tag("output", id="shown"),
        id="filters",
        role="search",
        hidden="",
    )


def _rows(matrix: Matrix, changes: Mapping[str, Change]) -> object:
    def described(result: Result) -> object:
        change = changes.get(address(result))
        return to_plain(result) | {
            "name": item_name(result),
            "address": address(result),
            "failed": failed_checks(result),
            "fails_run": fails_run(result),
            "change": change and _change(change),
        }

    return [
        {
            "case": to_plain(row.case),
            "flags": list(_flags(row)),
            "cells": [list(map(described, row.cells.get(c, ()))) for c in matrix.columns],
        }
        for row in matrix.rows
    ]


def _change(change: Change) -> object:
    result, before = change.result, change.before
    new = new_findings(before, result) if before and before.findings else []
    return {
        "kind": change.kind,
        "was": before and before.outcome,
        "findings": [number for number, found in enumerate(result.findings) if found in new],
        "target": _bisect_target(result),
    }


def _bisect_target(result: Result) -> str:
    """Return how `gradharness bisect` finds the case: by the path that its rerun command has."""
    with suppress(ValueError):
        words = shlex.split(result.rerun or "")
        for word in words[1 + (words[:1] == ["gradharness"]) :][:1]:
            if not word.startswith("--"):
                return f"{word.partition('::')[0]}::{result.case}"
    return result.case


def _lines(run: Run) -> object:
    return [
        {
            "location": line.location,
            "text": line.text,
            "met": [
                [address(r), r.findings.index(found), is_new(r, found)] for r, found in line.met
            ],
        }
        for line in by_line(run.results)
    ]


def _upgrades(comparison: Comparison) -> Iterator[object]:
    """Yield the version changes to bisect, without labels such as +cpu, which an index lacks."""
    for version in comparison.versions:
        before, after = ((text or "").partition("+")[0] for text in (version.before, version.after))
        if before and after and before != after:
            yield {"name": version.name, "before": before, "after": after}


def _flags(row: Row) -> Iterator[str]:
    if row.backends_disagree():
        yield "disagree"
    if row.device_disagreements():
        yield "devices"


def _packed(data: object) -> str:
    """Return the data as gzipped JSON in Base64, which cannot contain a closing script tag."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()
