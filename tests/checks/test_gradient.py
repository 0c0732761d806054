"""`value`, `finite` and `gradient`, as a case drives them."""

import numpy as np
import pytest

from gradharness import custom_vjp
from gradharness.backends import get_backend
from gradharness.run.problem import Expectation, Tolerance
from tests.checks.numeric import failed, leaf, normal, result_of, said, solve, with_rule


@pytest.fixture
def host():
    return get_backend("numpy", "cpu")


def sine(xp, factor=1.0):
    return with_rule(xp.sin, lambda g, x: factor * g * xp.cos(x))


def float32_only(f):
    def strict(x):
        if x.dtype != np.float32:
            raise TypeError("float32 only")
        return f(x)

    return strict


def expecting(**grad):
    return Expectation(grad={path: np.array(right, float) for path, right in grad.items()})


@pytest.mark.gpu
@pytest.mark.parametrize("drawn", [False, True])
def test_every_kind_of_leaf_and_output(backend, drawn):
    xp = backend.xp

    def problem(factor):
        def f(x, z, scalar, empty, index):
            y = sine(xp, factor)(x) * scalar + xp.sum(empty)
            return {"y": y, "z": z * xp.conj(z) * z, "picked": xp.take(x, index), "count": index}

        leaves = [
            leaf(normal(4)),
            leaf([1 + 2j, 0.5j], "complex64", "z"),
            leaf(1.5, path="scalar"),
            leaf(np.zeros((0, 2)), path="empty"),
            leaf([1, 1, 3], "int32", "index", grad=False),
        ]
        return solve(backend, f, *leaves, drawn=drawn)

    assert problem(1).outcome == "passed"
    assert [(f.check, f.leaf) for f in problem(1.001).findings] == [("gradient", "x")]


def test_a_finding_blames_the_rule_and_quotes_a_scalar_for_a_cotangent_of_one(backend_on):
    backend = backend_on("numpy")

    def rule(g, x):
        return 3 * g * x

    square = with_rule(lambda x: x * x, rule)
    (found,) = solve(backend, lambda x: backend.xp.sum(square(x)), [1, 2]).findings
    assert found.message.startswith("the gradient of x[1] is 6, but finite differences give 4 +- ")
    assert "a constant factor: 1.5 times" in found.message
    assert found.text == "def rule(g, x):"
    assert found.error_map is not None


def test_each_wrong_leaf_is_named(host):
    xp = host.xp
    leaves = [leaf(normal(3, seed=seed), path=path) for seed, path in enumerate("abc")]
    result = solve(host, lambda a, b, c: sine(xp, 2)(a) + b + sine(xp, -1)(c), *leaves)
    assert sorted(finding.leaf for finding in result.findings) == ["a", "c"]


@pytest.mark.parametrize(
    ("special", "kind"),
    [
        (lambda g: np.count_nonzero(g) == 1, "a one-hot cotangent"),
        (lambda g: g.min() == g.max() != 0, "a constant cotangent"),
        (lambda g: not g.any(), "a cotangent of zeros"),
    ],
)
def test_a_wrong_shortcut_for_one_kind_of_cotangent(host, special, kind):
    f = with_rule(lambda x: 2 * x, lambda g, x: np.ones_like(g) if special(g) else 2 * g)
    assert f"but not for {kind}" in solve(host, f, normal(5)).findings[0].message


def test_an_output_left_unused():
    import torch

    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, g, h):
            return 2 * g + 3 * h

    result = solve(get_backend("torch", "cpu"), Both.apply, normal(3))
    assert failed(result) == {"gradient"}
    assert "as the only output used" in said(result)


@pytest.mark.parametrize("reference", [None, "differentiable", "plain NumPy"])
@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.001, "failed")])
def test_code_that_rejects_float64(host, reference, factor, outcome):
    references = {"differentiable": host.xp.sin, "plain NumPy": lambda x: np.sin(np.asarray(x))}
    f = float32_only(sine(host.xp, factor))
    result = solve(host, f, normal(40), reference=references.get(reference))
    assert result.outcome == outcome, said(result)
    assert result.checks["value"] == ("passed" if reference else "not_applicable")


@pytest.mark.parametrize(("two", "outcome"), [(2, "passed"), (2.01, "failed")])
def test_a_kernel_that_takes_any_memory_for_float32(host, two, outcome):
    def kernel(formula, *arrays):
        out = np.zeros(arrays[0].shape, arrays[0].dtype)
        raw = [np.ascontiguousarray(a).view(np.float32)[: out.size] for a in arrays]
        out.view(np.float32)[: out.size] = formula(*raw)
        return out

    f = with_rule(
        lambda x: kernel(np.square, x), lambda g, x: kernel(lambda g, x: two * g * x, g, x)
    )
    result = solve(host, f, normal(30))
    assert (result.outcome, result.checks["value"]) == (outcome, "not_applicable"), said(result)


def test_too_few_bits_are_inconclusive_with_the_way_out(host):
    def f(x):
        if x.dtype != np.float16:
            raise TypeError("float16 only")
        return host.xp.sin(x)

    result = solve(host, f, leaf(normal(8), "float16"))
    assert result.outcome == "inconclusive"
    assert "give a `reference`" in result.reason


def test_a_broken_reference_is_no_pass(host):
    result = solve(host, host.xp.sin, normal(3), reference=lambda x: 1 / 0)
    assert result.outcome == "inconclusive"
    assert "the reference raised ZeroDivisionError" in result.reason


@pytest.mark.parametrize("reference", [lambda x: x * 1.0001, lambda x: x[:2], lambda x: (x, x)])
def test_a_value_that_differs_from_the_reference(host, reference):
    assert "value" in failed(solve(host, lambda x: x * 1, normal(3), reference=reference))


@pytest.mark.parametrize("scale", [1e-3, 1])
def test_a_value_that_is_wrong_in_float32_alone(host, scale):
    result = solve(host, lambda x: x * (1.01 if x.dtype == np.float32 else 1), scale * normal(3))
    assert "value" in failed(result)


def test_an_epsilon_that_follows_the_dtype(host):
    def f(x):
        return x / host.xp.sqrt(host.xp.mean(x * x) + np.finfo(x.dtype).eps)

    assert solve(host, f, 1e-3 * normal(6)).outcome == "passed"


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.001, "failed")])
def test_masks_that_differ_between_dtypes(host, factor, outcome):
    def f(x):
        mask = np.random.random((x.dtype.itemsize, *x.shape))[-1] < 0.5
        return sine(host.xp, factor)(x) * mask.astype(x.dtype)

    assert solve(host, f, normal(30)).outcome == outcome


@pytest.mark.parametrize(
    ("right", "outcome"),
    [([1, 1], "passed"), ([1, 1.001], "failed"), ([1], "failed"), (1, "failed")],
)
def test_expect_replaces_finite_differences_and_never_broadcasts(host, right, outcome):
    straight_through = with_rule(np.round, lambda g, x: g)
    assert solve(host, straight_through, [0.2, 1.7], expect=expecting(x=right)).outcome == outcome


def test_expect_leaves_the_other_leaves_to_finite_differences(host):
    leaves = leaf([1.0]), leaf([1.0], path="y")
    result = solve(host, lambda x, y: x + sine(host.xp, 2)(y), *leaves, expect=expecting(x=[1]))
    assert [finding.leaf for finding in result.findings] == ["y"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "rule", [lambda g, x: g * (x != 1), lambda g, x: g * (x > 1)], ids=["singular", "kink"]
)
def test_a_gradient_that_jumps_at_the_point_buys_no_allowance(host, rule, dtype):
    f = with_rule(lambda x: x * 1, rule)
    assert failed(solve(host, f, leaf([1], dtype), expect=expecting(x=[1]))) == {"gradient"}


@pytest.mark.parametrize(("found", "outcome"), [(np.exp(-45), "passed"), (0.0, "failed")])
def test_a_tiny_expectation_of_five_digits(host, found, outcome):
    f = with_rule(np.expm1, lambda g, x: g * found)
    policy = {"expect": expecting(x=[2.8625e-20]), "tolerance": Tolerance(atol=0)}
    assert solve(host, f, leaf([-45], "float64"), **policy).outcome == outcome


@pytest.mark.parametrize(
    ("tolerance", "outcome"),
    [
        (Tolerance(rtol=1e-2), "passed"),
        (Tolerance(atol=0.1), "passed"),
        (Tolerance(1e-4), "failed"),
    ],
)
def test_a_tolerance_of_the_users(host, tolerance, outcome):
    assert solve(host, sine(host.xp, 1.002), normal(50), tolerance=tolerance).outcome == outcome


def test_a_tolerance_can_be_tighter(host):
    assert solve(host, host.xp.sin, normal(50), tolerance=Tolerance(1e-12, 0)).outcome == "failed"


@pytest.mark.parametrize(
    ("name", "example", "draw"),
    [
        ("kink", "passed", "inconclusive"),
        ("infinite slope", "failed", "inconclusive"),
        ("infinite value", "inconclusive", "inconclusive"),
        ("NaN where smooth", "failed", "failed"),
        ("wrong where smooth", "failed", "failed"),
    ],
)
def test_at_an_exact_zero(host, name, example, draw):
    xp = host.xp
    f = {
        "kink": lambda x: xp.where(x > 0, x, 0 * x),
        "infinite slope": xp.sqrt,
        "infinite value": xp.log,
        "NaN where smooth": lambda x: xp.where(x > 1, xp.sqrt(x), 3 * x),
        "wrong where smooth": with_rule(np.sin, lambda g, x: g * np.cos(x) * (x != 0)),
    }[name]
    assert solve(host, f, [0, 0.5, 2]).outcome == example
    assert solve(host, f, [0, 0.5, 2], drawn=True).outcome == draw


def test_what_is_finite_is_checked_beside_what_is_not(host):
    def f(factor):
        return lambda x: sine(host.xp, factor)(x) + np.array([0, -np.inf], x.dtype)

    assert solve(host, f(1), [1, 2]).outcome == "passed"
    assert failed(solve(host, f(2), [1, 2])) == {"gradient"}


@pytest.mark.parametrize("drawn", [False, True])
def test_a_value_that_overflows_in_its_own_dtype_is_no_pass(host, drawn):
    f = with_rule(lambda x: x * x, lambda g, x: 3 * g * x)
    assert solve(host, f, [1e30], drawn=drawn).outcome == "inconclusive"


def test_integer_outputs_alone_are_no_pass(host):
    assert solve(host, host.xp.argmax, [1, 2]).outcome == "inconclusive"


def test_a_symmetrised_gradient_is_wrong_where_both_triangles_are_read(host):
    f = with_rule(lambda a: a * 1, lambda g, a: (g + g.T) / 2)
    matrix = [[3, 1], [1, 2]]
    assert failed(solve(host, f, matrix)) == {"gradient"}
    assert solve(host, f, leaf(matrix, domain="symmetric")).outcome == "passed"


@pytest.mark.parametrize("name", ["cholesky", "eigvalsh"])
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_function_of_one_triangle_needs_no_domain(library, name):
    backend, a = get_backend(library, "cpu"), normal(4, 4)
    result = solve(backend, getattr(backend.xp.linalg, name), a @ a.T + 4 * np.eye(4))
    assert result.outcome == "passed", said(result)


def test_a_right_draw_takes_few_evaluations(host):
    calls = []

    @custom_vjp
    def f(x):
        calls.append(x)
        return np.tanh(x)

    f.backward(lambda g, x: g / np.cosh(x) ** 2)
    assert solve(host, f, normal(3, 4), drawn=True).outcome == "passed"
    assert len(calls) <= 8


@pytest.mark.parametrize("name", ["flat", "residue", "jump", "saturated", "real jumps"])
def test_what_only_looks_like_a_fault(name):
    import torch

    nn = torch.nn.functional
    f, values = {
        "flat": (lambda x: nn.layer_norm(x, (1,)) * 1.7, normal(3, 1)),
        "residue": (lambda x: nn.layer_norm(x, [1], x.new_full([1], -2.4045222)), [[-1]]),
        "jump": (nn.normalize, np.zeros((2, 3))),
        "saturated": (lambda x: (torch.tanh(-12.856 * x) ** 2).sum(), [1.87, -0.71, -0.9, 1.68]),
        "real jumps": (lambda x: torch.linalg.qr(x)[1], 1e-3 * normal(4, 4)),
    }[name]
    backend = get_backend("torch", "cpu")
    result = solve(backend, f, values)
    # A saturated tanh has no digit of its gradient left in float32.
    assert result.outcome == ("inconclusive" if name == "saturated" else "passed"), said(result)
    if name in ("saturated", "real jumps"):
        planted = with_rule(lambda x: x * 1, lambda g, x: 1.01 * g)
        assert solve(backend, lambda x: f(planted(x)), values).outcome == "failed"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.001, "failed")])
def test_a_scalar_loss_under_autocast(seed, factor, outcome):
    import torch

    planted = with_rule(lambda x: x * 1, lambda g, x: factor * g)

    def f(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return (planted(x) @ w).float().sum()

    leaves = leaf(normal(9, 8, seed=seed)), leaf(normal(8, 8, seed=seed + 9), path="w")
    result = solve(get_backend("torch", "cpu"), f, *leaves)
    assert result.outcome == outcome, said(result)


@pytest.mark.parametrize(("tolerance", "faults"), [(None, {"gradient"}), ({"atol": 0.1}, set())])
def test_the_shares_of_a_tie_are_held_to_a_given_atol(tolerance, faults):
    def rule(g, x):
        tied = x == x.max()
        return g * tied / tied.sum() * (1 + 0.01 * (tied.sum() > 1))

    f, x = with_rule(lambda x: x.max(), rule), np.array([1.0, 2.0, 2.0])
    assert failed(result_of(f, x, device="cpu", tolerance=tolerance)) == faults
