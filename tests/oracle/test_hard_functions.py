import numpy as np
import pytest

from benchmarks.gradient_suites import hard
from gradharness.backends import get_backend
from tests.checks.numeric import failed, leaf, result_of, said

# Rounding leaves these with fewer than two digits in float32.
UNDECIDED = {"saturated_tanh", "one_minus_cos"}


def judged(case, **keywords):
    backend = get_backend("torch", "cpu")
    x = backend.put(leaf(case.point(0), case.dtype))
    return result_of(case.function(backend.xp, **keywords), x, device="cpu")


@pytest.mark.parametrize("case", hard.RIGHT, ids=lambda case: case.name)
def test_right(case):
    result = judged(case)
    assert result.outcome == ("inconclusive" if case.name in UNDECIDED else "passed"), said(result)


@pytest.mark.parametrize("case", hard.WRONG, ids=lambda case: case.name)
def test_wrong_with_the_rule_and_right_without(case):
    result, control = judged(case), judged(case, control=True)
    assert failed(result), said(result)
    assert failed(result) <= {"gradient", "finite"}, said(result)
    assert not control.findings, said(control)


@pytest.mark.parametrize("seed", range(10))
def test_any_one_element_is_found_and_named(seed):
    rng = np.random.default_rng(seed)
    size = int(10 ** rng.uniform(1, 4.5))
    index, factor = int(rng.integers(size)), 1 + 10 ** rng.uniform(-3, 0)

    def rule(xp, g, x):
        return g * xp.cos(x) * hard.one_in(xp, x, index, factor)

    case = hard.Hard(str(seed), "float32", hard.between(-1, 1, size), hard.sum_of_sines, rule)
    assert f"x[{index}] is" in judged(case).findings[0].message
