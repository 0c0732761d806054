"""Arrays that are worked through in pieces give what they would as a whole."""

import numpy as np
import pytest

from gradharness.oracle import rounding
from gradharness.oracle.comparison import Standard, agree, relative_distance
from gradharness.oracle.thresholds import FLOAT32, Tolerance


@pytest.mark.parametrize("seed", range(20))
def test_pieces_change_no_result(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    right = rng.normal(size=(9, 13)).T * np.geomspace(1e-3, 1e3, 13)[:, None]
    found = right.copy()
    found.flat[rng.integers(found.size)] += 10.0 ** rng.integers(-6, 0)
    if seed % 3 == 0:
        found[0, 0] = right[0, 0] = np.nan

    def results():
        pair = {"x": found}, {"x": right}
        sizes = rounding.max_and_rms(found, right)
        return [agree(*pair, Standard(FLOAT32, Tolerance())), relative_distance(*pair), *sizes]

    whole = results()
    monkeypatch.setattr(rounding, "_PIECE", 10)
    assert results() == pytest.approx(whole, rel=1e-12)
