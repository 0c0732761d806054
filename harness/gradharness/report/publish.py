"""Writing a run's report: `results.json`, `index.html` and `summary.md`."""

import json
from pathlib import Path

from gradharness.core.results import Run
from gradharness.report.baseline import compare
from gradharness.report.page import render_page
from gradharness.report.storage import PAGE, RESULTS, SUMMARY, to_plain, write_atomically
from gradharness.report.summary import render_summary


def publish(run: Run, directory: Path, baseline: Run | None = None) -> None:
    comparison = compare(run, baseline) if baseline else None
    write_atomically(directory / RESULTS, json.dumps(to_plain(run), allow_nan=False) + "\n")
    write_atomically(directory / PAGE, render_page(run, comparison))
    write_atomically(directory / SUMMARY, render_summary(run, comparison))
