import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

from gradharness import CheckFailed, check, guard
from gradharness.backends.jax.meshes import simulated_devices
from tests.checks.sharding.jax_layers import LAYERS, column, cross_entropy, example, row, sequence

X = jnp.arange(1.0, 9.0).reshape(4, 2) / 8


def findings(*args, **options):
    with pytest.raises(CheckFailed) as failure:
        check(*args, **options)
    return failure.value.result.findings


def of_sharding(found):
    return next(one for one in found if one.check == "sharding")


def mesh_of(kind=AxisType.Auto):
    return Mesh(simulated_devices(4), ("d",), axis_types=(kind,))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_a_correct_layer_passes(layer, ranks):
    f, args, placements = example(layer)
    result = check(f, *args, ranks={"tp": ranks}, placements=placements)
    assert result.checks["sharding"] == result.checks["transfer"] == "passed"


# A second maximum changes nothing.
FAULTS = [
    pytest.param(layer, {name: times}, id=f"{layer.__name__}-{name}-{times}")
    for layer, (_, _, names) in LAYERS.items()
    for name in names
    for times in (0, 2)
    if (name, times) != ("max", 2)
]


@pytest.mark.parametrize(("layer", "calls"), FAULTS)
def test_a_missing_or_doubled_collective_is_caught(layer, calls):
    f, args, placements = example(layer, **calls)
    assert findings(f, *args, ranks={"tp": 2}, placements=placements)


@pytest.mark.parametrize(
    ("layer", "calls", "words"),
    [
        (column, {"dx": 0}, "its own share, where the sum over 'tp' is due"),
        (sequence, {"dscale": 2}, "scale is 2 times the right one on every rank"),
        (row, {"y": 0}, "on rank 1 the value of output"),
        (cross_entropy, {"total": 2}, "from a doubled collective"),
    ],
)
def test_a_finding_names_the_pattern(layer, calls, words):
    f, args, placements = example(layer, **calls)
    found = findings(f, *args, ranks={"tp": 2}, placements=placements)
    assert words in of_sharding(found).message


def scaled(reduce):
    specs = P("dp", "tp"), P("tp")

    def backward(saved, g):
        def local(x, w, g):
            return g * w, reduce((g * x).sum(0))

        in_specs = *specs, specs[0]
        return jax.shard_map(local, in_specs=in_specs, out_specs=specs, check_vma=False)(*saved, g)

    f = jax.custom_vjp(lambda x, w: x * w)
    f.defvjp(lambda x, w: (x * w, (x, w)), backward)
    return f


@pytest.mark.parametrize("axis_type", ["auto", "explicit"])
def test_a_mesh_of_two_axes(axis_type):
    placements = {"x": ["shard(0)", "shard(1)"], "w": {"tp": "shard(0)"}}
    options = {"ranks": {"dp": 2, "tp": 2}, "placements": placements, "axis_type": axis_type}
    check(scaled(lambda dw: lax.psum(dw, "dp")), X, X[0], reference=jnp.multiply, **options)
    found = findings(scaled(lambda dw: lax.psum(dw, "tp")), X, X[0], **options)
    assert "wrong axis: over 'tp', where that over 'dp' is due" in of_sharding(found).message


@pytest.mark.parametrize("device", ["sim", "cpu"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_arguments_keep_their_shardings(kind, device):
    x = jax.device_put(X, NamedSharding(mesh := mesh_of(kind), P("d")))
    total = jax.shard_map(lambda x: lax.psum(x**3, "d"), mesh=mesh, in_specs=P("d"), out_specs=P())

    def f(x, w):
        assert jax.typeof(x).sharding.mesh == mesh.abstract_mesh
        return total(x) * w

    assert check(f, x, X[0], device=device).checks["sharding"] == "passed"


def test_the_opt_in_checks_run_on_a_mesh():
    x = jax.device_put(X, NamedSharding(mesh := mesh_of(), P("d")))
    f = jax.shard_map(lambda x: lax.psum(x**3, "d"), mesh=mesh, in_specs=P("d"), out_specs=P())
    check(f, x, checks=["forward_mode", "second_order", "compiled", "batched"])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_the_users_mesh(kind):
    with jax.set_mesh(mesh_of(kind)):
        x = jax.device_put(X, P("d"))
        assert check(lambda x, w: jnp.sin(x) * w, x, jnp.ones(2)).outcome == "passed"
        assert check(jnp.sin, jnp.ones(2)).outcome == "passed"


def on_its_own_mesh(x):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"))(x)


def on_every_device(x):
    assert jax.device_count() == jax.local_device_count() == len(jax.devices()) == 4
    return jax.pmap(lambda x: lax.psum(x**2, "i"), "i")(x)


@pytest.mark.parametrize("device", ["sim", "cpu"])
def test_f_gets_as_many_devices_as_it_needs(device):
    before = jax.devices()
    check(on_its_own_mesh, X, device=device)
    check(jax.pmap(lambda x: lax.psum(x**2, "i"), "i"), X, device=device)
    check(on_every_device, X, ranks=4, device=device)
    assert jax.devices() == before


@pytest.mark.parametrize("devices", [jax.devices("cpu")[:1], simulated_devices(4)], ids=len)
def test_f_may_close_over_a_mesh(devices):
    mesh = Mesh(devices, ("d",))
    f = jax.shard_map(lambda x: lax.psum(x**3, "d"), mesh=mesh, in_specs=P("d"), out_specs=P())
    check(f, X, device="sim")


def test_the_guards_watch_every_device():
    def f(x):
        last = np.asarray(lax.stop_gradient(jnp.ones(4, device=x_sharding)).addressable_data(3))
        return x * last + np.ones((4, 2), np.float32)

    x_sharding = NamedSharding(mesh_of(), P("d"))
    x = jax.device_put(X, x_sharding)
    assert {one.check for one in findings(f, x, device="sim")} == {"host_read", "transfer"}
    with guard("jax", device="sim", allow={"host_read": 1}) as seen:
        np.asarray(jax.device_put(x * 2, NamedSharding(mesh_of(), P())))
    assert [event.check for event in seen.events if not event.note] == ["host_read"]


def test_a_rule_that_gathers_its_gradient_fails_but_a_layout_of_xlas_choosing_does_not():
    def backward(x, g):
        return (lax.with_sharding_constraint(2 * x * g, P()),)

    f = jax.custom_vjp(jnp.square)
    f.defvjp(lambda x: (x * x, x), backward)
    options = {"ranks": {"d": 2}, "placements": {"x": "shard(0)"}}
    (found,) = findings(lambda x: f(x), X, **options)
    assert found.message.startswith("the gradient of x is replicated, but x is sharded as P")
    assert "with_sharding_constraint" in found.text
    check(lambda x: x.sum(), X, **options)
    check(lambda x: lax.with_sharding_constraint(x, P()) ** 2, X, **options)


def test_an_output_and_its_cotangent_are_placed_as_stated():
    seen = []
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (seen.append(jax.typeof(g).sharding.spec), g)[1:])
    options = {"ranks": {"d": 2}, "axis_type": "explicit"}
    check(lambda x: f(x), X, placements={"x": "shard(1)", "output": "shard(0)"}, **options)
    assert set(seen) == {P(None, "d")}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 3, "placements": {"x": "shard(0)"}}, "cannot share equally among 3"),
        ({"ranks": 2, "placements": {"x": "partial"}}, "in JAX f takes and returns whole arrays"),
        ({"ranks": 2, "placements": {"x": "shard(2)"}}, "x has 2 axes"),
        ({"ranks": 2, "placements": {"y": "shard(0)"}}, "the arrays are x, output"),
        ({"ranks": 2, "placements": {"x": "split"}}, "expected replicate, shard"),
        ({"ranks": {"a": 2, "b": 2}, "placements": {"x": "shard(0)"}}, "for each axis"),
        ({"ranks": {"a": 2}, "placements": {"x": {"b": "shard(0)"}}}, "'b' is not an axis"),
        ({"placements": {"x": "shard(0)"}}, "need ranks too"),
        ({"ranks": 0}, "1 or more"),
        ({"ranks": 1000}, "at most 64"),
    ],
)
def test_bad_options_say_what_is_wrong(options, words):
    with pytest.raises(ValueError, match=words):
        check(lambda x: x, X, **options)
