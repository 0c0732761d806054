"""The simulated device beyond what `tests/conformance` has recorded on a GPU."""

import numpy as np
import pytest

from gradharness import CheckFailed, accelerator, guard, namespace

xp = namespace("numpy")


@pytest.fixture
def m():
    return xp.asarray(np.arange(6.0).reshape(2, 3), device=accelerator("numpy"))


def events(source, m):
    anything = {"scalar_index": "any", "host_read": "any", "transfer": "any"}
    with guard("numpy", allow=anything) as seen:
        eval(source, {"xp": xp, "np": np, "m": m})
    return [event.check for event in seen.events]


def test_plain_code_is_guarded(m):
    with pytest.raises(CheckFailed, match="host_read"), guard("numpy"):
        float(xp.sum(m * m))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("xp.apply_along_axis(lambda row: row[0], 1, m)", ["scalar_index"]),
        ("xp.apply_along_axis(lambda row: row.sum(), 1, m)", []),
        ("m.fill(m.ptp())", ["host_read"]),
        ("m.put(0, 1.0)", ["scalar_index"]),
        ("xp.split(m, np.cumsum([1, 1]), axis=1)", []),
        ("xp.random.default_rng(0).normal(size=3) * m", []),
        ("xp.random.rand(3, dtype=xp.float32) * xp.random.rand() * m", []),
    ],
)
def test_events(source, expected, m):
    assert events(source, m) == expected


@pytest.mark.parametrize(
    "source",
    ["xp.sum([m, m])", "m + [1, 2, 3]", "xp.asarray([m.sum(), 1])", "xp.tile(m, xp.asarray(2))"],
)
def test_what_cupy_refuses_is_refused(source, m):
    with pytest.raises(TypeError):
        events(source, m)


def test_what_cupy_lacks_is_lacking(m):
    with pytest.raises(AttributeError, match="CuPy has no insert"):
        xp.insert(m, 0, 1.0)


def test_an_element_is_a_view_as_in_cupy(m):
    element = m[0, 1]
    m[0, 1] = 7
    assert float(element) == 7


def test_a_flat_write_reaches_a_transposed_array(m):
    m.T.flat[1] = -1
    assert m.tolist() == [[0, 1, 2], [-1, 4, 5]]


def test_an_upload_shares_no_memory_with_the_host():
    host = np.zeros(2)
    device = xp.asarray(host)
    host += 1
    assert device.tolist() == [0, 0]


def test_a_rule_around_a_scipy_function_makes_no_copy(project):
    project.env["SCIPY_ARRAY_API"] = "1"
    script = """
import numpy as np
from scipy import special
from gradharness import check, custom_vjp

erf = custom_vjp(lambda x: special.erf(x))
erf.backward(lambda g, x: g * 2 / np.pi**0.5 * np.exp(-x * x))
assert not check(erf, np.array([0.5, -1.0]), device="sim").events
"""
    finished = project.python("-c", script)
    assert finished.code == 0, finished.output
