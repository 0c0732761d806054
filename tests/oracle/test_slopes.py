import numpy as np
import pytest

from gradharness.oracle.coordinates import norm, random_direction
from gradharness.oracle.slopes import LocalFunction


def slope_of(f, x):
    x = np.asarray(x, float)
    with np.errstate(all="ignore"):
        return LocalFunction(f, x, f(x)).slope(np.ones(x.size))


@pytest.mark.parametrize(
    ("f", "derivative"),
    [
        (np.sin, np.cos),
        (lambda x: np.sin(1e4 * x), lambda x: 1e4 * np.cos(1e4 * x)),
        (lambda x: np.exp(x) + 1e6, np.exp),
        (lambda x: np.log(x * x), lambda x: 2 / x),
    ],
)
def test_the_error_bar_holds_the_derivative_and_is_tight(f, derivative):
    x = np.random.default_rng(0).standard_normal(500)
    slope, right = slope_of(f, x), derivative(x)
    assert (np.abs(slope.value - right) <= slope.error_bar).mean() > 0.99
    assert np.median(slope.error_bar / np.abs(right)) < 1e-5


def test_a_kink_is_told_from_one_close_by():
    slope = slope_of(np.abs, [0.0, 1e-7, -1.0])
    assert slope.kinked.tolist() == [True, False, False]
    assert slope.value[1:] == pytest.approx([1, -1])


def test_the_flat_stairs_of_float32_are_not_taken_for_the_slope():
    slope = slope_of(lambda x: np.sin(x.astype(np.float32)).astype(float), [0.5, 1.0])
    assert slope.rounded
    assert slope.value == pytest.approx(np.cos([0.5, 1.0]), rel=1e-3)


def test_a_direction_moves_every_coordinate_in_exact_steps():
    x = np.random.default_rng(0).uniform(1.1, 1.9, 1001)
    direction = random_direction(np.random.default_rng(1), x)
    assert (np.abs(direction) > x / 2.01).all()
    assert 400 < (direction > 0).sum() < 600
    assert ((x + direction * 2.0**-30) - x == direction * 2.0**-30).all()


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_norm_survives_any_scale(scale):
    with np.errstate(all="ignore"):
        assert norm(np.array([3.0, 4.0]) * scale) / scale == pytest.approx(5)
