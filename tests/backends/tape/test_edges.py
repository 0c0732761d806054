"""What finite differences cannot check: kinks, ties, extreme values and dtypes."""

import math

import array_api_compat.torch as torch_xp
import numpy as np
import pytest
import torch

from gradharness import check
from gradharness.backends import get_backend
from gradharness.backends.tape import rules
from gradharness.backends.tape.tracer import RULES
from gradharness.core.leaves import Leaf

INF = math.inf


def gradient(backend, source, values, dtype="float32"):
    x = backend.put(Leaf("x", np.array(values, dtype), dtype))
    with np.errstate(all="ignore"):
        (y,), pullback = backend.vjp(lambda a: [eval(source, {"xp": backend.xp, "x": a[0]})], [x])
        return backend.fetch(*pullback([backend.xp.ones_like(y)]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "values"),
    [
        ("abs(x)", [0, -0.0, -2]),
        ("abs(x * (1 + 1j))", [0, 1]),
        ("xp.max(x)", [3, 1, 3, 3]),
        ("xp.min(x, axis=0)", [[1, 2], [1, 3]]),
        ("xp.max(x)", [-INF, -INF]),
        ("xp.maximum(x, xp.flip(x))", [1, 2, 2, 3]),
        ("xp.sort(x) * xp.arange(3)", [2, 1, 1]),
        ("xp.prod(x)", [0, 2, 3]),
        ("xp.prod(x)", [0, 2, 0]),
        ("xp.cumulative_prod(x)", [2, 0, 3, 0, 5]),
        ("x ** 0 + x ** 1 + x ** 2", [0, 1]),
        ("xp.zeros_like(x) ** x", [0.5, 2]),
        ("x ** xp.zeros_like(x)", [0, 2]),
        ("xp.sqrt(x)", [0, 4]),
        ("xp.std(x)", [2, 2, 2]),
        ("xp.linalg.vector_norm(x)", [0, 0]),
        ("xp.linalg.vector_norm(x, ord=1)", [0, -2]),
        ("xp.linalg.vector_norm(x, ord=3)", [0, -2]),
        ("xp.linalg.vector_norm(x, ord=xp.inf)", [2, -2, 1]),
        ("xp.logaddexp(x, xp.flip(x))", [1e30, 1e30, -1e30, 1e30]),
        ("xp.logaddexp(x, xp.zeros_like(x))", [-INF, -200, 200]),
        ("xp.tanh(x) + xp.expm1(-abs(x))", [-100, 100]),
        ("xp.where(x > 0, x, xp.zeros_like(x))", [0, 1]),
        ("xp.linalg.eigvalsh(x + x.T)", [[1, 0], [0, 1]]),
        ("abs(xp.sqrt(-xp.linalg.eigvals(x)))", [[2, 1], [0.5, 3]]),
        ("xp.linalg.svdvals(x)", [[1, 0], [0, 1]]),
    ],
)
def test_torch_agrees(tape, source, values):
    x = torch.tensor(values, dtype=torch.float32, requires_grad=True)
    eval(source, {"xp": torch_xp, "x": x}).sum().backward()
    np.testing.assert_allclose(gradient(tape, source, values), x.grad, rtol=1e-5, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "values", "expected"),
    [
        ("xp.linalg.det(x)", [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        ("xp.hypot(x, x)", [0, 3e30], [0, 2**0.5]),
        ("xp.atan2(x, xp.flip(x))", [0, 0], [0, 0]),
        ("xp.clip(x, 0, 1)", [-1, 0, 0.5, 1, 2], [0, 0.5, 1, 0.5, 0]),
        ("xp.logaddexp(x, -xp.inf)", [-INF, 0], [0.5, 1]),
        ("xp.asinh(x) * 1e30", [1e30], [1]),
        ("xp.max(x)", [1, math.nan], [0, 1]),
    ],
)
def test_known_values(tape, source, values, expected):
    np.testing.assert_allclose(gradient(tape, source, values), expected, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("values", [[[2, 1], [0, 3]], [[0, 1], [-1, 0]], np.zeros((0, 0))])
@pytest.mark.parametrize(
    ("real", "complex_"), [("float32", "complex64"), ("float64", "complex128")]
)
def test_eig_is_complex_whatever_the_values(tape, values, real, complex_):
    def f(arrays):
        return [*tape.xp.linalg.eig(*arrays), tape.xp.linalg.eigvals(*arrays)]

    x = tape.put(Leaf("x", np.array(values, real), real))
    assert [str(y.dtype) for y in [*f([x]), *tape.vjp(f, [x])[0]]] == [complex_] * 6


@pytest.mark.parametrize("values", [[[2.0, 1.0], [0.5, 3.0]], [[0.5, 1.0], [-1.0, 0.0]]])
def test_numpys_own_eig_keeps_its_dtype_when_traced(values):
    def f(arrays):
        return [*np.linalg.eig(*arrays), np.linalg.eigvals(*arrays)]

    x = np.array(values)
    traced, _ = get_backend("numpy", "cpu").vjp(f, [x])
    assert [y.dtype for y in traced] == [y.dtype for y in f([x])]
    assert check(np.linalg.eigvals, x, device="cpu").outcome == "passed"


# These take no floating array.
NOTHING_TO_DIFFERENTIATE = """arange bitwise_and bitwise_invert bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor broadcast_shapes empty eye fft.fftfreq fft.rfftfreq isdtype ones
    zeros"""


def test_every_function_of_the_standard_has_a_rule():
    import array_api_strict  # a development dependency, which a GPU machine may lack

    rules.load()
    modules = {
        "": array_api_strict,
        "linalg.": array_api_strict.linalg,
        "fft.": array_api_strict.fft,
    }
    missing = set()
    for prefix, module in modules.items():
        ours = getattr(np, prefix[:-1]) if prefix else np
        for name in module.__all__:
            function = getattr(ours, name, None)
            if callable(function) and not isinstance(function, type) and name[0] != "_":
                known_as = function.__name__ if isinstance(function, np.ufunc) else name
                if prefix + known_as not in RULES:
                    missing.add(prefix + name)
    assert missing == set(NOTHING_TO_DIFFERENTIATE.split())
