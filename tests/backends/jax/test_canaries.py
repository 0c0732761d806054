"""A hook that a release of JAX has disarmed must stop the run."""

import contextlib
import importlib
import pkgutil

import jax
import jax.numpy as jnp
import pytest

import gradharness.backends.jax as package
from gradharness import allow_scalar, check
from gradharness.backends import get_backend
from gradharness.backends.jax import _private, hooks
from gradharness.core.errors import GuardDisarmed
from gradharness.hooking import cpython, import_time_settings, patching
from gradharness.run import arming

MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
]
FALSE_ALARM = "without it a right function may fail, but no wrong one passes"
SEEN_OTHERWISE = "another hook reports the same operation"
# The hooks that no canary notices when they have no effect.
UNNOTICED = {
    "debug_callback.impl": SEEN_OTHERWISE,
    "debug_print.impl": SEEN_OTHERWISE,
    "lax.full_like": FALSE_ALARM,
    "jax._src.lax.lax.stop_gradient": FALSE_ALARM,
    "MeshComputation.compile": FALSE_ALARM,
    "compiler.compile_or_get_cached": FALSE_ALARM,
    "ad.instantiate_zeros": FALSE_ALARM,
    "Config.update": FALSE_ALARM,
    "DynamicJaxprTrace.stage_value": FALSE_ALARM,
    "DynamicJaxprTrace.process_custom_jvp_call": FALSE_ALARM,
    "DynamicJaxprTrace.process_custom_vjp_call": FALSE_ALARM,
}
UNNOTICED_ON_CPU = UNNOTICED | {"lax.full": "there is no other device to put an array on"}


def name_of(owner):
    name = getattr(owner, "__name__", None) or getattr(owner, "name", type(owner).__name__)
    return name.rpartition(".")[2]


@contextlib.contextmanager
def sabotaged(sabotage):
    """Install `sabotage(label, install, *arguments)` in place of each `install(*arguments)`."""
    labels = {
        patching.patched: lambda owner, name, _: f"{name_of(owner)}.{name}",
        cpython.Interception: lambda function, _: f"{function.__module__}.{function.__name__}",
        cpython.without_buffer_protocol: lambda _: "the buffer protocol",
        hooks._in_every_thread: lambda setting, _: name_of(setting),
        hooks._added: lambda _, item: "the device" if isinstance(item, str) else "allow_scalar",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arming, "_trip_canaries_once", arming.trip_canaries)
        for install, label in labels.items():
            for module in (*MODULES, import_time_settings):
                if vars(module).get(install.__name__) is install:
                    patch.setattr(
                        module,
                        install.__name__,
                        lambda *a, install=install, label=label: sabotage(label(*a), install, *a),
                    )
        yield


def run(device):
    return check(jnp.sin, jnp.ones(3), device=device)


def stops(device, hook, instead):
    """Return whether the run stops if `instead(install, *arguments)` installs this hook."""
    jax.clear_caches()  # What was traced or compiled with every hook would hide the loss of one.
    with sabotaged(
        lambda label, install, *a: instead(install, *a) if label == hook else install(*a)
    ):
        try:
            run(device)
        except GuardDisarmed:
            return True
    return False


@pytest.fixture(params=["guarded", "cpu"])
def on(request, device):
    yield device if request.param == "guarded" else "cpu"
    jax.clear_caches()


@pytest.fixture
def installed(on):
    """How each hook of a run is installed, by its label."""
    found = {}

    def note(label, install, *arguments):
        found[label] = install
        return install(*arguments)

    with sabotaged(note):
        assert run(on).outcome == "passed"
    return found


def test_a_renamed_target_stops_the_run(on, installed):
    def renamed(install, owner, name, wrap):
        return install(owner, f"{name}_renamed", wrap)

    attributes = [hook for hook, install in installed.items() if install is patching.patched]
    assert len(attributes) > 15
    assert [hook for hook in attributes if not stops(on, hook, renamed)] == []


def test_a_hook_with_no_effect_stops_the_run(on, installed):
    unnoticed = {
        hook for hook in installed if not stops(on, hook, lambda *_: contextlib.nullcontext())
    }
    assert unnoticed == (UNNOTICED_ON_CPU if on == "cpu" else UNNOTICED).keys() & installed.keys()


@pytest.mark.parametrize("name", _private._PATHS)
def test_a_private_name_exists_and_its_loss_is_loud(name, monkeypatch):
    assert getattr(_private, name) is not None
    monkeypatch.delattr(_private, name)
    monkeypatch.setitem(_private._PATHS, name, f"{_private._PATHS[name]}_renamed")
    with pytest.raises(GuardDisarmed, match=f"JAX {jax.__version__} lacks .*_renamed"):
        getattr(_private, name)


@pytest.mark.parametrize("name", ["BACKWARD_PASS", "MAPS_A_TREE", "MAPPED_LEAVES"])
def test_a_renamed_frame_trips_a_canary(name, monkeypatch):
    def reacts():
        [canary] = (c for c in package.create("sim").canaries() if c.hooks == "stack frames")
        canary.trip()
        return canary.fired(None)

    assert reacts()
    monkeypatch.setattr(_private, name, "renamed")
    assert not reacts()


def test_a_hook_gets_and_replaces_arguments_by_name():
    def hook(call, b):
        return call(b=-b)

    assert _private.wrapped(lambda a, b: (a, b), hook, "b")(1, 2) == (1, -2)
    assert _private.wrapped(lambda b, a: (a, b), hook, "b")(2, a=1) == (1, -2)
    assert _private.wrapped(lambda a, *, b=2: (a, b), hook, "b")(1) == (1, -2)
    assert _private.wrapped(lambda *a, b: (a, b), hook, "b")(0, 1, b=2) == ((0, 1), -2)
    with pytest.raises(GuardDisarmed, match="lacks the parameter b"):
        _private.wrapped(lambda a, c: None, hook, "b")


def test_a_release_that_is_too_old_is_refused_except_on_the_cpu(monkeypatch):
    monkeypatch.setattr(_private, "IS_SUPPORTED", False)
    with pytest.raises(GuardDisarmed, match="too old for the guards"):
        package.create("sim")
    assert list(package.create("cpu").canaries()) == []


def with_a_mesh(f):
    with jax.set_mesh(jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Explicit,))):
        f()


MODES = {
    "jit": lambda f: jax.jit(f)(),
    "grad": lambda f: jax.grad(lambda a: (f(), a)[1])(1.0),
    "vmap": lambda f: jax.vmap(lambda a: (f(), a)[1], axis_name="i")(jnp.ones(2)),
    "mesh": with_a_mesh,
    "disable_jit": lambda f: jax.disable_jit()(f)(),
    "x64": lambda f: jax.enable_x64(True)(f)(),
    "transfer guard": lambda f: jax.transfer_guard("disallow_explicit")(f)(),
    "debug_nans": lambda f: jax.debug_nans(True)(f)(),
    "strict dtypes": lambda f: jax.numpy_dtype_promotion("strict")(f)(),
    "strict ranks": lambda f: jax.numpy_rank_promotion("raise")(f)(),
    "leak checks": lambda f: jax.checking_leaks()(f)(),
    "key reuse checks": lambda f: jax.debug_key_reuse(True)(f)(),
    "host by default": lambda f: jax.default_device(jax.devices("cpu")[0])(f)(),
    "allow_scalar": lambda f: allow_scalar()(f)(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_the_canaries_fire_in_any_mode_and_leave_no_trace(mode, on, capfd):
    backend, tripped, settings = get_backend("jax", on), [], dict(jax.config.values)

    def trip():
        with arming.armed(backend):
            tripped.append(arming.trip_canaries(backend))

    MODES[mode](trip)
    assert (tripped, capfd.readouterr().out, dict(jax.config.values)) == ([None], "", settings)
