"""A `TensorArray` must give what NumPy gives, in value and in dtype."""

import itertools

import numpy as np
import pytest
import torch

from gradharness import guard
from gradharness.backends.torch import arrays, tensor_array
from gradharness.backends.torch.tensor_array import TensorArray
from gradharness.core.dtypes import round_to
from gradharness.core.leaves import Leaf, View
from gradharness.oracle.coordinates import random_direction

pytestmark = pytest.mark.gpu

EDGES = [0.0, -0.0, 1.0, -2.5, 1e-40, 5e-324, 6e4, 3e38, 1e300, np.inf, -np.inf, np.nan]
FLOATS = ["float16", "float32", "float64"]


@pytest.fixture
def place(device):
    return torch.device("cuda" if device == "cuda" else "cpu")


@pytest.fixture
def kept(place):
    return lambda values: TensorArray(torch.tensor(values, device=place))


@pytest.fixture(autouse=True)
def _no_warnings():
    with np.errstate(all="ignore"):
        yield


def assert_same(found, right, *, on_device=True):
    assert isinstance(found, TensorArray if on_device and np.ndim(right) else type(right))
    np.testing.assert_array_equal(np.asarray(found), right, strict=True)


@pytest.mark.parametrize("ufunc", tensor_array._UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_on_every_pair_of_edge_values(ufunc, kept):
    bitwise = ufunc in (np.bitwise_and, np.bitwise_or, np.invert)
    values, dtypes = ([0, 1, -7], ["bool", "int64"]) if bitwise else (EDGES, FLOATS)
    for pair in itertools.product(dtypes, repeat=2):
        one, other = (np.array(values).astype(dtype) for dtype in pair)
        if ufunc.nin == 1:
            assert_same(ufunc(kept(one)), ufunc(one))
            continue
        if ufunc is np.copysign:  # A conversion may change the sign of a NaN.
            other = other[:-1]
        one = one[:, None]
        assert_same(ufunc(kept(one), kept(other)), ufunc(one, other))
        assert_same(ufunc(one, kept(other)), ufunc(one, other))
        for number in (*other, *other.tolist()):
            assert_same(ufunc(kept(one), number), ufunc(one, number))
            assert_same(ufunc(number, kept(other)), ufunc(number, other))


ON_DEVICE = {
    "max": lambda x: (x.max(), (-abs(x)).max(initial=0), x.max(initial=0)),
    "argmax": lambda x: (x.argmax(), abs(x).argmax()),
    "sums": lambda x: (x.sum(), x.mean(), (x > 0).sum(), np.einsum("i,i", *[x.ravel()] * 2)),
    "truth": lambda x: (x.all(), x.any(), np.any(x != x), np.iscomplexobj(x)),
    "equal": lambda x: (np.array_equal(x, x.copy()), np.array_equal(x, x[:1])),
    "where": lambda x: (np.where(x > 0, x, 0), np.where(x, 1.5, x.astype(float))),
    "indexing": lambda x: (x[1, 2], x[..., :1, :], x[x > 0], x.ravel()[np.array([3, 0])]),
    "moving": lambda x: (np.flip(x), x.mT, x.mT.ravel(), np.broadcast_to(x, (2, *x.shape))),
    "nonzero": lambda x: (np.flatnonzero(x), *np.array_split(np.flatnonzero(x), 3)),
    "new": lambda x: (np.zeros(3, like=x), np.zeros_like(x), np.ones_like(x)),
    "dtypes": lambda x: (np.square(x, dtype=float), x.astype("float16"), (x > 0) * 0.5),
}


@pytest.mark.parametrize("name", ON_DEVICE)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("odd", [0.0, np.inf, np.nan])
def test_what_the_checks_use_stays_on_the_device(name, dtype, odd, kept):
    x = np.random.default_rng(0).integers(-4, 5, (4, 4)).astype(dtype)  # Their sums are exact.
    x[2, 1] = odd
    for found, right in zip(ON_DEVICE[name](kept(x)), ON_DEVICE[name](x), strict=True):
        assert_same(found, right)


def test_the_rest_is_left_to_numpy(kept):
    x = np.arange(6.0).reshape(2, 3)
    for work in (np.sin, np.median, np.tril, lambda x: x * 1j, lambda x: x.sum(0), np.add.reduce):
        assert_same(work(kept(x)), work(x), on_device=False)
    assert_same(kept(x).ravel().view(complex), x.ravel().view(complex), on_device=False)
    assert kept(x[:0]).max(initial=-1) == -1


def test_a_write_reaches_the_array_or_raises(kept):
    def written(x):
        x[1:3] *= 2
        x[x > 6] = -1
        np.minimum(x, 3, out=x, where=np.arange(8) > 4)
        x.view(np.int64)[...] &= -1 << 52
        return x

    assert_same(written(kept(np.arange(8.0))), written(np.arange(8.0)))
    for write in (lambda x: x.fill(0), lambda x: np.copyto(x, 0), lambda x: np.asarray(x).sort()):
        with pytest.raises(ValueError, match="read-only"):
            write(kept(np.arange(8.0)))


@pytest.mark.parametrize("dtype", [*FLOATS, "bfloat16"])
def test_rounding_gives_a_new_array(dtype, kept):
    x = np.random.default_rng(0).standard_normal(100).astype("float32")
    array = kept(x)
    assert_same(rounded := round_to(array, dtype), round_to(x, dtype))
    rounded *= 0
    assert_same(array, x)


def test_a_direction_has_both_signs_no_small_element_and_a_seed(kept):
    scale = kept(np.full(10_000, 4.0))
    one, again, other = (
        np.asarray(random_direction(np.random.default_rng(seed), scale)) for seed in (0, 0, 1)
    )
    assert 2 <= abs(one).min() < 2.01 < 3.99 < abs(one).max() <= 4
    assert abs(np.sign(one).mean()) < 0.05
    assert np.array_equal(one, again)
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.05


@pytest.mark.parametrize("view", [View(), View(offset=65), View(padded=True)])
@pytest.mark.parametrize(
    "layout", ["contiguous", "transposed", "channels_last", "strided", "broadcast"]
)
def test_a_leaf_gives_the_same_memory_wherever_it_is_kept(layout, view, kept, place):
    x = np.tile(np.arange(24, dtype="float32").reshape(3, 2, 4), (2, 1, 1, 1))
    found, right = (
        arrays.put(Leaf("x", values, "bfloat16", layout=layout, view=view), place)
        for values in (kept(x), x)
    )
    assert (found.stride(), found.storage_offset()) == (right.stride(), right.storage_offset())
    assert found.dtype == torch.bfloat16
    assert found.untyped_storage().tolist() == right.untyped_storage().tolist()


def test_no_guard_and_no_default_device_sees_the_arithmetic(dev, device):
    x = TensorArray(torch.ones(4, device=dev))
    with guard("torch", device=device), torch.device("meta"):
        total = (x * np.arange(4.0)).sum() + x[0] + np.asarray(x)[1]
        x.tensor.sin()
    assert total == 8
