"""Hand-written rules that are right in one plain call, and wrong in some other use."""

import pytest

from gradharness.backends import get_backend
from gradharness.core.names import GUARDS
from tests.checks.numeric import failed, leaf, normal, said, solve, with_rule

pytestmark = pytest.mark.gpu
PAIR = leaf(normal(3, 3)), leaf(normal(3, 3, seed=1), path="w")
UNGUARDED = dict.fromkeys(GUARDS, "not the point here")


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize("stashes", [False, True])
def test_a_rule_that_keeps_its_input_outside_the_graph(backend_on, torch, stashes):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (Sine if stashes else ctx).x = x
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * (Sine if stashes else ctx).x.cos()

    result = solve(backend_on("torch"), Sine.apply, normal(5))
    assert failed(result) == ({"gradient"} if stashes else set()), said(result)
    assert ("called twice in one graph" in said(result)) == stashes


@pytest.mark.parametrize("name", ["numpy", "torch"])
@pytest.mark.parametrize("copies", [False, True])
def test_a_rule_that_returns_its_workspace(backend_on, name, copies):
    backend, workspaces = backend_on(name), {}
    xp = backend.xp

    def rule(g, x):
        workspace = workspaces.setdefault(x.dtype, xp.zeros_like(x))
        workspace[...] = g * xp.cos(x)
        return workspace * 1 if copies else workspace

    result = solve(backend, with_rule(xp.sin, rule), normal(5))
    assert failed(result) == (set() if copies else {"gradient"}), said(result)


def test_two_calls_may_draw_other_random_numbers(backend_on, torch):
    sine = with_rule(torch.sin, lambda g, x: g * x.cos())
    result = solve(backend_on("torch"), lambda x: torch.dropout(sine(x), 0.5, True), normal(16))
    assert result.outcome == "passed", said(result)


@pytest.mark.parametrize(
    ("use", "status", "remark"),
    [
        (lambda ctx, g: ctx.slope * g, "passed", ""),
        (lambda ctx, g: ctx.slope.mul_(g).clone(), "failed", "in a second backward pass"),
        (lambda ctx, g: vars(ctx).pop("slope") * g, "passed", "one graph f raises KeyError"),
    ],
)
def test_a_second_pass_over_one_graph(backend_on, torch, use, status, remark):
    class Sine(torch.autograd.Function):
        backward = staticmethod(use)

        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

    result = solve(backend_on("torch"), Sine.apply, normal(5))
    assert (result.outcome, result.checks["repeatable"]) == (status, status), said(result)
    assert remark in said(result)


def product(torch, *, jvp=None, vmap=None):
    class Product(torch.autograd.Function):
        generate_vmap_rule = vmap is None
        forward = staticmethod(lambda x, w: x * w)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return tuple(g * other for other in reversed(ctx.saved_tensors))

    if jvp:
        Product.jvp = staticmethod(lambda ctx, dx, dw: jvp(*ctx.saved_tensors, dx, dw))
    if vmap:
        Product.vmap = staticmethod(lambda info, axes, *given: (vmap(axes, *given), 0))
    return Product.apply


@pytest.mark.parametrize(
    ("jvp", "message"),
    [
        (lambda x, w, dx, dw: sum(t * a for t, a in ((dx, w), (dw, x)) if t is not None), None),
        (lambda x, w, dx, dw: dx * w + dw * x, "raises TypeError"),
        (
            lambda x, w, dx, dw: (
                dx * w if dw is None else dw * w if dx is None else dx * w + dw * x
            ),
            "with only w",
        ),
    ],
)
def test_forward_mode_with_one_argument_fixed(backend_on, torch, jvp, message):
    result = solve(backend_on("torch"), product(torch, jvp=jvp), *PAIR, checks={"forward_mode"})
    assert result.checks["forward_mode"] == ("failed" if message else "passed"), said(result)
    assert (message or "") in said(result)


@pytest.mark.parametrize("heeds_none", [True, False])
def test_vmap_over_one_argument(backend_on, torch, heeds_none):
    def vmap(axes, *given):
        pairs = zip(given, axes, strict=True)
        x, w = (
            a.movedim(axis, 0) if axis is not None else a if heeds_none else a[:, None]
            for a, axis in pairs
        )
        return x * w

    result = solve(backend_on("torch"), product(torch, vmap=vmap), *PAIR, checks={"batched"})
    assert result.checks["batched"] == ("passed" if heeds_none else "failed"), said(result)
    assert ("with vmap over x alone" in said(result)) != heeds_none


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda xp, x: xp.sin(x), None),
        (lambda xp, x: xp.sine(x), "the forward pass raises AttributeError"),
        (lambda xp, x: xp.sin(x.astype("float32")), "output as float32[3], but otherwise"),
    ],
)
def test_the_body_that_runs_when_nothing_is_differentiated(backend_on, body, message):
    import jax

    xp = jax.numpy
    f = jax.custom_vjp(lambda x: body(xp, x))
    f.defvjp(lambda x: (xp.sin(x), x), lambda x, g: (g * xp.cos(x),))
    result = solve(backend_on("jax"), f, leaf([0.1, 0.2, 0.3], "bfloat16"))
    assert result.checks["value"] == ("failed" if message else "passed"), said(result)
    assert (message or "") in said(result)


def product_by_need(torch, rule):
    """`rule` gets the cotangent, both arguments, and which of their gradients are needed."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, g):
            return rule(g, *ctx.saved_tensors, ctx.needs_input_grad)

    return Product.apply


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize(("first", "outcome"), [(0, "passed"), (1, "failed")])
def test_a_rule_that_misreads_which_gradients_are_needed(torch, device, first, outcome):
    def rule(g, x, w, needed):
        return g * w if needed[first] else None, g * x if needed[1 - first] else None

    f = product_by_need(torch, rule)
    result = solve(get_backend("torch", device), f, [1, 2], leaf([3, 4], path="w"))
    assert result.outcome == outcome, said(result)


@pytest.mark.parametrize(("error", "outcome"), [(1e-9, "passed"), (1e-5, "failed")])
def test_a_solver_whose_steps_depend_on_what_is_differentiated(backend_on, torch, error, outcome):
    def rule(g, x, w, needed):
        return g * w * (1 if all(needed) else 1 + error), g * x

    result = solve(backend_on("torch"), product_by_need(torch, rule), *(x.widened() for x in PAIR))
    assert result.outcome == outcome


@pytest.mark.parametrize("stashes", [False, True])
def test_a_rule_that_keeps_only_a_mask_outside_the_graph(backend_on, torch, stashes):
    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (Relu if stashes else ctx).mask = x > 0
            return x.relu()

        @staticmethod
        def backward(ctx, g):
            return g * (Relu if stashes else ctx).mask

    result = solve(backend_on("torch"), Relu.apply, normal(3, 4))
    assert failed(result) == ({"gradient"} if stashes else set()), said(result)


def test_a_second_call_keeps_to_where_f_is_defined(backend_on, torch):
    def gaps(x):
        assert x[-1] > x[0]
        return x.diff()

    log = with_rule(torch.log, lambda g, x: g / x)
    for f in (gaps, torch.diff):  # One raises on a reversed input, and one gives NaN.
        result = solve(backend_on("torch"), lambda x, f=f: log(f(x)), [1, 2, 4], skip=UNGUARDED)
        assert result.outcome == "passed", said(result)


@pytest.mark.parametrize("heeds_zeros", [True, False])
def test_a_jvp_rule_that_meets_a_symbolic_zero(backend_on, heeds_zeros):
    import jax

    f = jax.custom_jvp(lambda x, w: x * w)

    def rule(primals, tangents):
        pairs = zip(tangents, reversed(primals), strict=True)
        zero = jax.custom_derivatives.SymbolicZero if heeds_zeros else ()
        return f(*primals), sum(t * a for t, a in pairs if not isinstance(t, zero))

    f.defjvp(rule, symbolic_zeros=True)
    result = solve(backend_on("jax"), f, *PAIR)
    assert failed(result) == (set() if heeds_zeros else {"gradient"}), said(result)
    assert ("differentiated, the forward pass raises" in said(result)) != heeds_zeros


def test_f_may_itself_differentiate_by_a_leaf_that_is_then_frozen(backend_on, torch):
    sine = with_rule(torch.sin, lambda g, x: g * x.cos())

    def f(x, w):
        return sine(torch.autograd.grad((x * x * w).sum(), x, create_graph=True)[0])

    result = solve(backend_on("torch"), f, *PAIR)
    assert result.outcome == "passed", said(result)


FAULTY_PRODUCTS = {
    None: lambda g, x: g * x,
    "dtype": lambda g, x: g.double() * x,
    "transfer": lambda g, x: (g.cpu() * x.cpu()).to(g.device),
    "host_read": lambda g, x: g * x if g.any() else g,
    "mutation": lambda g, x: g.mul_(x),
}


@pytest.mark.parametrize(("check", "multiply"), FAULTY_PRODUCTS.items())
def test_the_path_for_a_frozen_input_gets_every_check(backend_on, torch, check, multiply):
    def rule(g, x, w, needed):
        return (g * w, g * x) if needed[0] else (None, multiply(g, x))

    result = solve(backend_on("torch"), product_by_need(torch, rule), *PAIR)
    assert failed(result) == {check} - {None}, said(result)
    assert all(f.message.startswith("with only w differentiated, ") for f in result.findings)


@pytest.mark.parametrize(("check", "multiply"), FAULTY_PRODUCTS.items())
def test_the_path_for_an_unused_output_gets_every_check(backend_on, torch, check, multiply):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(x)
            return x.sin(), x.cos()

        @staticmethod
        def backward(ctx, g, h):
            (x,) = ctx.saved_tensors
            if h is None:
                return multiply(g, x.cos())
            return -h * x.sin() + (0 if g is None else g * x.cos())

    result = solve(backend_on("torch"), Both.apply, normal(5))
    assert failed(result) == {check} - {None}, said(result)


def sine_of(torch, rule):
    """With all that `torch.func` asks for. `rule` multiplies the cotangent and the cosine."""

    class Sine(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.sin())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

        @staticmethod
        def backward(ctx, g):
            return rule(g, ctx.saved_tensors[0].cos())

    return Sine.apply


@pytest.mark.parametrize("check", [None, "dtype", "mutation"])
def test_a_rule_is_still_seen_inside_vmap(backend_on, torch, check):
    sine = torch.vmap(torch.vmap(sine_of(torch, FAULTY_PRODUCTS[check])))
    result = solve(backend_on("torch"), lambda x: 2 * sine(x), normal(2, 3, 4))
    assert failed(result) == {check} - {None}, said(result)


def test_a_rule_inside_a_gradient_that_f_takes_raises_no_alarm(backend_on, torch):
    sine = sine_of(torch, torch.mul)
    result = solve(backend_on("torch"), torch.func.grad(lambda x: sine(sine(x)).sum()), normal(4))
    assert result.outcome == "passed", said(result)


@pytest.mark.parametrize("method", ["mul", "mul_"])
def test_vmap_over_the_cotangent_alone(backend_on, torch, method):
    sine = sine_of(torch, lambda g, cosine: getattr(cosine, method)(g))
    result = solve(backend_on("torch"), sine, normal(4), checks={"batched"})
    assert failed(result) == ({"batched"} if method == "mul_" else set()), said(result)
    assert ("vmap over the cotangent alone" in said(result)) == (method == "mul_")


@pytest.mark.parametrize("check", [None, "dtype", "mutation"])
def test_the_rule_of_a_rule(backend_on, torch, check):
    times = product_by_need(torch, lambda h, g, c, _: (h * c, FAULTY_PRODUCTS[check](h, g)))
    result = solve(backend_on("torch"), sine_of(torch, times), normal(4), checks={"second_order"})
    assert failed(result) == ({"second_order"} if check else set()), said(result)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_what_a_custom_gradient_returns(backend_on, dtype):
    import jax

    square = jax.custom_gradient(lambda x: (x * x, lambda g: (2 * g * x).astype(dtype)))
    x = leaf([0.25, -1, 2], "bfloat16")
    result = solve(backend_on("jax"), lambda x: square(x.astype("float32").astype(x.dtype)), x)
    assert ("dtype" in failed(result)) == (dtype == "float32"), said(result)


def test_a_rule_with_a_wrong_path_for_a_cotangent_of_one(backend_on, torch):
    def rule(g, x):
        return torch.where(g == 1, x, 2 * x * g)

    result = solve(backend_on("torch"), with_rule(lambda x: (x * x).sum(), rule), normal(5))
    assert failed(result) == {"gradient"}, said(result)
    assert "not for a cotangent of ones" in said(result)
