import numpy as np
import pytest

from gradharness.oracle.comparison import mismatch
from gradharness.oracle.wording import describe, error_map
from tests.checks.numeric import normal

RIGHT = normal(3, 3) + 1j * normal(3, 3, seed=1)


def described(found, right=RIGHT):
    with np.errstate(all="ignore"):
        return describe(mismatch("w", found, right, np.array(1e-9)), "the gradient of", "it is")


@pytest.mark.parametrize(
    ("found", "pattern"),
    [
        (2 * RIGHT, "a constant factor: 2 times"),
        (-RIGHT, "the sign is flipped"),
        (RIGHT.T, "the transpose"),
        (RIGHT.conj(), "the complex conjugate"),
        (0 * RIGHT, "all zeros"),
        (np.tril(RIGHT), "the wrong elements are zero"),
    ],
)
def test_patterns(found, pattern):
    assert f"pattern: {pattern}" in described(found)


def test_no_pattern_is_made_up():
    assert "pattern" not in described(RIGHT + normal(3, 3, seed=2))


def test_the_worst_element_is_named_with_digits_that_tell_it_apart():
    text = described(np.array([1.00000002, 1.00000005, 1]), np.ones(3))
    assert text.startswith("the gradient of w[1] is 1.00000005, but it is 1 +- 1e-09\n2 of 3 ")


def test_the_map_is_a_window_on_the_worst_element():
    found = np.zeros((2, 100, 100))
    found[1, 99, 50] = 3
    window = error_map(mismatch("w", found, 0 * found, np.array(1.0)))
    plane, row, column = window.origin
    assert (plane, window.errors[99 - row][50 - column]) == (1, 3)
