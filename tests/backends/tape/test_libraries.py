"""Library code that finds its own namespace works under the tape."""

import array_api_extra as xpx
import numpy as np
import pytest
from array_api_compat import array_namespace

from gradharness import check

pytestmark = pytest.mark.gpu


def softmax(x, weights):
    xp = array_namespace(x, weights)
    scores = xp.exp(x - xp.max(x, axis=-1, keepdims=True)) * weights
    return scores / xp.sum(scores, axis=-1, keepdims=True) + xp.zeros(3, dtype=x.dtype)


FUNCTIONS = {
    "softmax": lambda x, fixed: softmax(x, fixed),
    "plain array first": lambda x, fixed: softmax(fixed, x * x),
    "apply_where": lambda x, _: xpx.apply_where(x > 0, x, lambda v: v**3, fill_value=0.0),
    "at": lambda x, fixed: xpx.at(fixed)[:, 1].set(x[:, 0] ** 2, copy=True),
    "atleast_nd": lambda x, _: xpx.atleast_nd(x, ndim=4),
    "cov": lambda x, _: xpx.cov(x),
    "create_diagonal": lambda x, _: xpx.create_diagonal(x, offset=1),
    "kron": lambda x, fixed: xpx.kron(x, fixed),
    "nan_to_num": lambda x, _: xpx.nan_to_num(x) + xpx.isclose(x, x),
    "pad": lambda x, _: xpx.pad(x, 1),
    "sinc": lambda x, _: xpx.sinc(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_is_right(tape, name):
    values = np.random.default_rng(0).normal(size=(2, 3))
    x, fixed = tape.xp.asarray(values), tape.xp.asarray(values**2 + 1)
    allow = {"host_read": "any"} if name == "apply_where" else {}  # It selects with a mask.
    result = check(lambda a: FUNCTIONS[name](a, fixed), x, device=tape.device, allow=allow)
    assert result.outcome == "passed"
