import itertools

import pytest
import torch
from torch.jit._script import script
from torch.utils.checkpoint import checkpoint

from gradharness import check, custom_vjp, to_host
from gradharness.core.errors import Unsupported

pytestmark = pytest.mark.gpu


class OldCube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


class OldCubeWithJvp(OldCube):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_forward(x)
        return OldCube.forward(ctx, x)

    jvp = OldCube.backward


@pytest.fixture
def x(dev):
    return torch.tensor([1.0, 2.0], device=dev)


def derivative(backend, mode, f):
    """Of an elementwise function."""

    def reverse(xs):
        outputs, pullback = backend.vjp(f, xs)
        return pullback([torch.ones_like(outputs[0])])

    def forward(xs):
        return backend.jvp(f, xs, [torch.ones_like(xs[0])])[1]

    return {"reverse": reverse, "forward": forward}[mode]


def cubes(backend):
    def by_rule(xs):
        return backend.custom_vjp(lambda a: [a[0] ** 3], lambda g, a: [3 * a[0] ** 2 * g[0]], xs)

    return {
        "plain": lambda xs: [xs[0] ** 3],
        "moved": lambda xs: [backend.move(backend.move(xs[0], "host") ** 3, "device")],
        "custom_vjp": by_rule,
        "old": lambda xs: [OldCube.apply(xs[0])],
        "old with jvp": lambda xs: [OldCubeWithJvp.apply(xs[0])],
    }


def has_rule(kind, modes, batched):
    if kind.startswith("old") and (batched or modes == ("forward", "forward")):
        return False
    return kind not in ("old", "custom_vjp") or "forward" not in modes


MODES = ("reverse", "forward")


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("modes", [*zip(MODES), *itertools.product(MODES, MODES)], ids="-".join)
@pytest.mark.parametrize("kind", ["plain", "moved", "custom_vjp", "old", "old with jvp"])
def test_every_nesting_is_right_or_has_no_rule(backend, x, kind, modes, batched):
    f = cubes(backend)[kind]
    for mode in modes:
        f = derivative(backend, mode, f)
    f, argument = (backend.vmap(f), x[None]) if batched else (f, x)
    if has_rule(kind, modes, batched):
        expected = [3, 12] if len(modes) == 1 else [6, 12]
        assert backend.fetch(f([argument])[0]).ravel().tolist() == expected
    else:
        with pytest.raises(Unsupported):
            f([argument])


@pytest.mark.parametrize("kind", ["plain", "moved", "custom_vjp"])
def test_the_gradient_of_a_batched_function(backend, x, kind):
    (gradient,) = derivative(backend, "reverse", backend.vmap(cubes(backend)[kind]))([x])
    assert gradient.tolist() == [3, 12]


def test_f_sees_the_primals_memory_and_a_rule_the_very_cotangent(backend, x):
    received, cotangent = [], torch.ones(1, device=x.device).expand(2)

    def f(xs):
        xs[0].mul_(2)
        return backend.custom_vjp(list, lambda g, _: received.append(g[0]) or g, xs)

    _, pullback = backend.vjp(f, [x])
    assert pullback([cotangent])[0].tolist() == [2, 2]
    assert x.tolist() == [2, 4]
    assert received[0] is cotangent


def test_unused_inputs_and_outputs(backend, x):
    _, pullback = backend.vjp(lambda xs: [xs[0] * 2, xs[1] * 3, xs[0].argmax()], [x, x.clone()])
    used, unused = pullback([torch.ones_like(x), None, None])
    assert (used.tolist(), unused) == ([2, 2], None)


def test_a_tensor_that_f_closes_over_gets_no_gradient(backend, x):
    weight = x.clone().requires_grad_()
    derivative(backend, "reverse", lambda xs: [xs[0] * weight])([x])
    assert weight.grad is None


def test_a_reentrant_checkpoint_has_a_first_derivative_alone(backend, x):
    def f(xs):
        return [checkpoint(torch.sin, xs[0], use_reentrant=True)]

    first = derivative(backend, "reverse", f)
    assert torch.allclose(first([x])[0], x.cos())
    with pytest.raises(Unsupported, match="backward pass of its own"):
        derivative(backend, "reverse", first)([x])


def test_operations_are_counted_by_line_in_both_passes(backend, dev):
    def rows(gs, _):
        return [torch.stack([row * 2 for row in gs[0]])]

    def count(n):
        def f(xs):
            return backend.custom_vjp(lambda a: [a[0] * 2], rows, xs)

        return backend.count_operations(f, [torch.ones(n, 2, device=dev)])

    assert count(8) - count(3) == {(__file__, rows.__code__.co_firstlineno + 1): 5}


@custom_vjp
def sine(a):
    return a.sin()


@sine.backward
def _(g, a):
    return g * a.cos()


@pytest.mark.parametrize(
    ("f", "operator"),
    [
        (lambda a: a**3, "** 3"),
        (torch.sin, "sin"),
        (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), "tanh"),
        (lambda a: to_host(sine(a)).exp(), "exp"),
    ],
    ids=["function", "builtin", "module", "rule and move"],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_compiler_is_handed_the_users_code(f, operator, x, device, monkeypatch):
    graphs, compile = [], torch.compile

    def spy(graph, _):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **kwargs: compile(f, backend=spy, **kwargs))
    assert check(f, x, device=device, checks=["compiled"]).checks["compiled"] == "passed"
    assert any(operator in code for code in graphs)


def test_code_that_the_compiler_passes_over_is_not_called_compiled(backend, x):
    with pytest.raises(Unsupported, match="nothing"):
        backend.compile(torch.compiler.disable(lambda xs: [xs[0] * 2]))([x])


def test_a_sparse_gradient_is_checked():
    embedding = torch.nn.Embedding(3, 2, sparse=True)
    assert check(embedding, torch.tensor([1, 1]), device="cpu").outcome == "passed"


def test_forward_mode_draws_once_even_when_it_starts_again(backend, x):
    def f(xs):
        return [OldCubeWithJvp.apply(xs[0] * torch.rand_like(xs[0]))]

    with backend.evaluating(0, wide=False):
        expected = f([x])[0]
    with backend.evaluating(0, wide=False):
        assert backend.jvp(f, [x], [x])[0][0].tolist() == expected.tolist()


def scripted_rows(a):
    total = a[0]
    for i in range(len(a)):
        total = total + a[i]
    return total


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_loop_is_counted_and_torchs_own_loops_are_not(backend, dev):
    def growth(f):
        def count(n):
            ones = torch.ones(n, 2, device=dev)
            return backend.count_operations(lambda xs: [f(xs[0])], [ones]).total()

        return count(16) - count(8)

    lstm = torch.nn.LSTM(2, 2).to(dev)
    assert growth(lambda a: lstm(a)[0].cumprod(0) * sum(a.size(1) for _ in range(len(a)))) == 0
    with torch.jit.optimized_execution(False):
        assert growth(script(scripted_rows)) == 16
