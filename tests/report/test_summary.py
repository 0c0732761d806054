from gradharness.core.results import Finding
from gradharness.report.baseline import compare
from gradharness.report.summary import render_summary
from tests.report.samples import result, run


def test_it_tells_what_failed_where_and_whether_that_is_new():
    now = run(result(outcome="failed"), result(backend="jax"))
    summary = render_summary(now, compare(now, run(result())))
    assert summary.startswith("## ❌ gradharness: Failed: 1 of 2 items")
    assert "| `torch` | `sim` | 1 | 0 |" in summary
    assert "regressed: square[torch]" in summary
    assert "| `gradient` | `cases/square.yaml:15` | `gradient went wrong` |" in summary


def test_users_text_stays_in_its_code_span_and_its_table_cell():
    finding = Finding("error", "forward", "`a` | <b>\n\n# @team")
    summary = render_summary(run(result(outcome="failed", findings=[finding])), None)
    assert r"| `` `a` \| <b> # @team `` |" in summary


def test_it_stays_within_what_github_shows():
    finding = Finding("error", "forward", "x" * 2000)
    results = [result(f"c{i}", outcome="failed", findings=[finding]) for i in range(1000)]
    summary = render_summary(run(*results), None)
    assert len(summary.encode()) < 2**20 / 10
    assert "950 more" in summary
