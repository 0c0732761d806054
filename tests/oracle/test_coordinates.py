import numpy as np
import pytest

from gradharness.oracle.coordinates import Coordinates, random_direction
from tests.checks.numeric import leaf, normal


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("domain", [None, "symmetric", "lower", "upper"])
def test_a_move_stays_in_the_domain_and_the_covector_gives_its_slope(domain, dtype):
    def draw(seed):
        return normal(2, 3, 3, seed=seed) + (
            1j * normal(2, 3, 3, seed=9 + seed) if "x" in dtype else 0
        )

    shape = {"symmetric": lambda a: a + a.mT.conj(), "lower": np.tril, "upper": np.triu}
    project = shape.get(domain, lambda a: a)
    x, gradient = leaf(project(draw(0)), dtype, domain=domain), draw(1)
    space = Coordinates([x], {"x"})
    direction = random_direction(np.random.default_rng(0), space.scale())
    move = space.leaves_at(space.point + direction)[0].value - x.value
    assert np.allclose(project(move), 2 * move if domain == "symmetric" else move)
    assert space.covector({"x": gradient}) @ direction == pytest.approx(
        np.vdot(gradient, move).real
    )


def test_steps_spare_what_is_not_finite_and_stay_within_bounds():
    masked, bounded = leaf([1, -np.inf], path="a"), leaf([0.5, 0.99], path="b", bounds=(0, 1))
    scale = Coordinates([masked, bounded], {"a", "b"}).scale()
    assert scale[0] > 0 == scale[1]
    assert (bounded.value + scale[2:] / 4 < 1).all()
