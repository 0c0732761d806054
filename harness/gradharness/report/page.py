"""The HTML report."""

from html import escape

from gradharness.report.baseline import Comparison
from gradharness.report.text import explain
from gradharness.report.verdict import item_name, verdict_of
from gradharness.results import Run


def render_page(run: Run, comparison: Comparison | None) -> str:
    lines = [str(verdict_of(run)), *(comparison.lines() if comparison else []), *run.problems]
    lines += [f"{item_name(result)}: {explain(result)}" for result in run.results]
    text = escape("\n\n".join(lines))
    return f'<!doctype html><meta charset="utf-8"><title>gradharness</title><pre>{text}</pre>'
