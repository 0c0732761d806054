import pytest

from gradharness.report.verdict import verdict_of
from tests.report.samples import result, run


@pytest.mark.parametrize(
    ("outcomes", "details", "state"),
    [
        (["passed", "skipped", "known"], {}, "passed"),
        (["passed", "inconclusive"], {}, "failed"),
        (["known"], {}, "passed"),
        (["passed", "failed"], {}, "failed"),
        (["passed", "fixed"], {}, "failed"),
        (["passed"], {"problems": ["a.yaml:1: broken"]}, "failed"),
        (["passed"], {"complete": False}, "incomplete"),
        (["failed"], {"complete": False}, "failed"),
        (["skipped"], {}, "unverified"),
        ([], {}, "unverified"),
    ],
)
def test_only_a_whole_run_that_verified_something_passes(outcomes, details, state):
    results = [result(outcome=outcome) for outcome in outcomes]
    assert verdict_of(run(*results, **details)).state == state


def test_undecided_fuzzing_neither_fails_nor_counts_as_verified():
    verdict = verdict_of(run(result("a"), result("b", outcome="inconclusive", kind="fuzz")))
    assert str(verdict) == "Passed: 1 item verified (1 inconclusive, 1 passed)"
