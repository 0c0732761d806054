import pytest

from gradharness.run import cotangents
from gradharness.run.observe import RunFailed, observe
from gradharness.run.problem import Function
from tests.checks.numeric import leaf, with_rule

pytestmark = pytest.mark.gpu


def gradient(backend, f, **keywords):
    function = Function(backend, lambda arrays: f(*arrays))
    run = observe(function, [leaf([1, 2])], cotangents.ONES.make, 0, **keywords)
    return run.gradients["x"].value.tolist()


def test_a_graph_is_pulled_back_again(backend):
    assert gradient(backend, lambda x: x * x * x, backward_passes=2) == [3, 12]


def test_each_pull_has_a_fresh_cotangent(backend):
    def rule(g, x):
        g *= 2
        return g

    assert gradient(backend, with_rule(lambda x: 2 * x, rule), backward_passes=2) == [2, 2]


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_the_second_pull_starts_from_what_the_first_left(backend_on, name):
    def spoil(g, x):
        memory = x.data if name == "torch" else x  # behind autograd's back
        memory *= 2
        return g * x

    f = with_rule(lambda x: x * x, spoil)
    assert gradient(backend_on(name), f) == [2, 4]
    assert gradient(backend_on(name), f, backward_passes=2) == [4, 8]


def test_torch_refuses_a_saved_tensor_that_was_written_to(backend_on):
    f = with_rule(lambda x: x * x, lambda g, x: g * x.mul_(2))
    assert gradient(backend_on("torch"), f) == [2, 4]
    with pytest.raises(RunFailed, match="modified by an inplace operation"):
        gradient(backend_on("torch"), f, backward_passes=2)
