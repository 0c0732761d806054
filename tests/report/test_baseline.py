import pytest

from gradharness.report.baseline import compare
from tests.report.samples import environment, result, run


def kinds(now, before):
    return [change.kind for change in compare(run(*now), run(*before)).changes]


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        ("passed", "passed", []),
        ("failed", "failed", []),
        ("passed", "failed", ["regressed"]),
        ("inconclusive", "failed", ["regressed"]),
        ("passed", "inconclusive", ["regressed"]),
        ("inconclusive", "inconclusive", []),
        ("failed", "passed", ["fixed"]),
        ("known", "fixed", ["fixed"]),
        ("known", "failed", ["changed"]),
        ("failed", "skipped", ["changed"]),
        ("failed", "inconclusive", ["changed"]),
        ("failed", "known", ["changed"]),
        ("passed", "skipped", ["changed"]),
    ],
)
def test_what_a_move_is_called(before, now, expected):
    assert kinds([result(outcome=now)], [result(outcome=before)]) == expected


def test_a_further_failing_check_is_a_regression():
    worse = result(outcome="failed", failing=["gradient", "host_read"])
    assert kinds([worse], [result(outcome="failed")]) == ["regressed"]


def test_a_case_that_moved_to_another_file_is_the_same_case():
    assert kinds([result(id="elsewhere/b.yaml::square[torch]")], [result()]) == []


def test_the_same_device_is_preferred_and_another_will_do():
    broken_on_gpu = result(outcome="failed", device="cuda")
    assert kinds([broken_on_gpu], [result()]) == ["regressed"]
    assert kinds([result(outcome="failed")], [broken_on_gpu, result()]) == ["regressed"]


def test_the_lines_name_regressions_beside_the_versions_that_changed():
    before = run(result("a"), result("b"))
    newer = environment(packages={"torch": "2.14.0", "jax": "0.11.2"})
    now = run(result("a", outcome="failed"), result("c"), environment=newer)
    assert compare(now, before).lines() == [
        "since the baseline: 1 regressed, 1 new, 1 gone",
        "  regressed: a[torch]",
        "  environment: torch 2.13.0 -> 2.14.0, jax none -> 0.11.2",
    ]
