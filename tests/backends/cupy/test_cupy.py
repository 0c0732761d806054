"""What only real CuPy has: kernels, its own functions on traced arrays, its random state."""

import numpy as np
import pytest

from gradharness import CheckFailed, check, custom_vjp, guard, namespace
from gradharness.backends import get_backend
from gradharness.core.errors import Unavailable

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu

SOURCE = """
extern "C" __global__ void scale(const float* x, const float* y, float* out, int n) {
    int i = blockDim.x * blockIdx.x + threadIdx.x;
    if (i < n) out[i] = x[i] * y[i];
}
"""


@pytest.fixture(autouse=True)
def gpu(backend_on):
    return backend_on("cupy")


@pytest.fixture
def x():
    return cupy.asarray([0.5, -1.0, 2.0], dtype="float32")


def raw_product(a, b):
    assert type(a) is type(b) is cupy.ndarray
    out = namespace("cupy").empty(a.shape, dtype=a.dtype)
    arguments = (cupy.ascontiguousarray(a), cupy.ascontiguousarray(b), out, np.int32(a.size))
    cupy.RawKernel(SOURCE, "scale")((1,), (32,), arguments)
    return out


def elementwise_product(a, b):
    return cupy.ElementwiseKernel("T a, T b", "T out", "out = a * b", "product")(a, b)


@pytest.mark.parametrize("product", [raw_product, elementwise_product])
def test_kernels_run_in_a_hand_written_forward_and_backward(x, product):
    square = custom_vjp(lambda s: product(s, s))
    square.backward(lambda g, s: 2 * product(g, s))
    options = {"reference": lambda a: cupy.sin(a) ** 2 * 3}
    assert check(lambda a: square(cupy.sin(a)) * 3, x, **options).outcome == "passed"

    square.backward(lambda g, s: product(g, s))
    with pytest.raises(CheckFailed, match="gradient"):
        check(lambda a: square(cupy.sin(a)) * 3, x, **options)


def test_a_kernel_with_no_rule_says_so(gpu, x):
    with pytest.raises(TypeError, match="kernel product has no derivative rule"):
        gpu.vjp(lambda a: [elementwise_product(x, a[0])], [x])


def test_cupys_own_functions_take_traced_arrays(x):
    fixed = cupy.eye(3, dtype="float32") + 1

    def f(a):
        joined = cupy.concatenate([a, fixed @ a, cupy.matmul(a, fixed), fixed[0] / (a + 3)])
        picked = cupy.get_array_module(a).where(joined > 0, cupy.tanh(joined), joined)
        return cupy.sum(picked) + cupy.linalg.norm(cupy.asarray(a)) + fixed[0].dot(a)

    before = dict(vars(cupy))
    assert check(f, x).outcome == "passed"
    assert all(vars(cupy)[name] is member for name, member in before.items())


@pytest.mark.parametrize("write", ["plain[0] = a[0]", "plain[:] = a", "plain += a", "plain[i] = a"])
def test_a_traced_value_cannot_be_written_into_a_plain_array(gpu, x, write):
    def f(arrays):
        names = {"plain": x.copy(), "a": arrays[0], "i": cupy.arange(3)}
        exec(write, names)
        return [names["plain"]]

    with pytest.raises(TypeError, match="lose its gradient"):
        gpu.vjp(f, [x])


def test_a_routines_own_reads_are_notes_under_the_tape(x):
    result = check(lambda a: cupy.linalg.pinv(cupy.outer(a, a) + cupy.diag(a)), x)
    assert result.outcome == "passed"
    assert {(event.check, event.note) for event in result.events} == {("host_read", True)}


def test_the_random_state_is_seeded_and_put_back(gpu):
    def draw(seed):
        with gpu.evaluating(seed, wide=False):
            return cupy.random.rand(3).tolist()

    cupy.random.seed(1)
    undisturbed = cupy.random.rand(3).tolist()
    cupy.random.seed(1)
    assert draw(5) == draw(5) != draw(6)
    assert cupy.random.rand(3).tolist() == undisturbed


def test_a_guard_leaves_no_hook_behind(x):
    def members():
        return [dict(vars(owner)) for owner in (cupy.ndarray, cupy.flatiter, cupy._core)]

    before = members()
    with pytest.raises(CheckFailed), guard("cupy"):
        x.tolist()
    assert members() == before


@pytest.mark.parametrize("elsewhere", ["sim", "cpu"])
def test_there_is_no_other_device(elsewhere):
    with pytest.raises(Unavailable, match="only on a CUDA GPU"):
        get_backend("cupy", elsewhere)
