"""No check depends on which others ran before it."""

import pytest

from benchmarks.gradient_suites import hard
from gradharness.backends import get_backend
from gradharness.checks.runner import run
from gradharness.core.names import OPT_IN
from gradharness.run.problem import Function, Policy, Problem
from tests.checks.numeric import leaf, normal

TORCH = get_backend("torch", "cpu")


def assert_alone_as_in_full(f, *leaves, **policy):
    subject = Function(TORCH, lambda arrays: f(*arrays))
    problem = Problem(subject, subject, leaves, Policy(**policy))
    full = run(problem)
    for name, status in full.checks.items():
        alone = run(problem, only=[name])
        assert alone.checks[name] == status, name
        assert [r for r in full.findings if r.check == name] == [
            r for r in alone.findings if r.check == name
        ]
    return full


@pytest.mark.parametrize("case", [*hard.RIGHT, *hard.WRONG], ids=lambda case: case.name)
def test_on_the_hard_functions(case):
    assert_alone_as_in_full(case.function(TORCH.xp), leaf(case.point(0), case.dtype))


@pytest.mark.parametrize("quick", [False, True])
def test_with_every_check_on_a_function_that_rounds_inside(quick):
    def f(x, w):
        return (x.bfloat16() @ w.bfloat16()).to(x.dtype).tanh()

    leaves = leaf(normal(6, 40)), leaf(normal(40, 5, seed=1) / 6, path="w")
    checks = frozenset(OPT_IN) - {"compiled"}
    assert_alone_as_in_full(f, *leaves, checks=checks, quick=quick)
