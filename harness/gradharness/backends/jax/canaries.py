"""Small programs that each family of hooks must react to. Most are only traced, to be cheap."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from traceback import walk_stack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from gradharness.backends.jax import _private, counting, hooks, settings
from gradharness.backends.jax.devices import DevicePair, devices_on
from gradharness.backends.jax.jaxprs import walk
from gradharness.backends.jax.own_copies import upload
from gradharness.backends.jax.staging.tracing import faithful_trace
from gradharness.backends.protocol import Canary
from gradharness.core.names import GuardName
from gradharness.core.results import Event
from gradharness.hooking.recorder import Recorder, allow_scalar, isolated

__name__ = "gradharness_canaries"  # The hooks ignore the rules and indexing of our own modules.

_VALUES = np.ones(2, np.float32)


def canaries(pair: DevicePair) -> list[Canary]:
    def canary(name: str, test: Callable[[DevicePair, Any], Iterator[bool]]) -> Canary:
        def trip() -> None:
            with settings.evaluating(pair, wide=test is _keys):
                reactions.extend(test(pair, upload(_VALUES, pair.accelerator)))

        reactions: list[bool] = []
        return Canary(name, trip, lambda _: all(reactions))

    tests = {"hand-written rules": _rules, "random keys": _keys, "tracing": _tracing}
    if pair.device != "cpu":
        tests |= {"copies": _copies, "indexing": _indexing, "stack frames": _frames}
    if pair.device == "sim":
        tests["the simulated device"] = _simulation
    return [canary(*each) for each in tests.items()]


def _count(check: GuardName, f: Callable[..., Any], *args: Any) -> int:
    return sum(e.count for e in _events(f, *args) if e.check == check and not e.note)


def _events(f: Callable[..., Any], *args: Any) -> list[Event]:
    with isolated(Recorder()) as recorder:
        jax.block_until_ready(f(*args))
    return recorder.events


def _copies(pair: DevicePair, x: Any) -> Iterator[bool]:
    reads: list[Any] = [lambda a: a.copy_to_host_async(), np.asarray]
    if devices_on("cpu"):  # Callbacks need JAX's own CPU client.
        call_back = partial(jax.pure_callback, np.sin, jax.typeof(x))
        reads.append(jax.jit(lambda a: jax.lax.cond(True, call_back, lambda a: a, a)))
    yield from (_count("host_read", read, x) > 0 for read in reads)
    yield _count("transfer", jax.device_put, x, pair.host) > 0
    yield _count("transfer", jax.make_array_from_callback, (2,), x.sharding, lambda _: _VALUES) > 0


def _simulation(pair: DevicePair, x: Any) -> Iterator[bool]:
    yield _count("host_read", np.from_dlpack, x) > 0
    yield jax.default_device.get_global() == x.device
    for module in (jax, _private.xla_bridge):
        yield all(len(d) > 1 or d == [x.device] for d in (module.devices(), module.local_devices()))
    yield jax.default_backend() == x.device.platform == "gpu"
    yield jax.lax.platform_dependent(cuda=lambda: "gpu", default=lambda: None) == "gpu"
    with jax.default_device(pair.host):
        on_host = jax.device_put(_VALUES)
    yield pair.place_of(on_host) == "host"


def _indexing(pair: DevicePair, x: Any) -> Iterator[bool]:
    def index_13_elements(a: Any) -> Any:
        _ = a.at[0].set(a[0]), a.take(0), [*a], jnp.unstack(a), jax.lax.unstack(a)
        _ = jax.lax.index_in_dim(a, 0, 0, False), jax.lax.dynamic_index_in_dim(a, 0, 0, False)
        ref = jax.new_ref(a)
        ref[0] = ref[1]
        with allow_scalar():
            return a + a[0]

    jitted = jax.jit(index_13_elements)
    for f in (jitted, jitted, jitted.lower(x).compile()):  # The second call finds JAX's caches.
        reads = [event for event in _events(f, x) if event.check == "scalar_index"]
        yield sum(read.count for read in reads) == 13 and any(read.note for read in reads)
    yield _count("scalar_index", lambda: [*x, *reversed(x)]) == 4
    yield hooks.GUARDED.value


def _frames(pair: DevicePair, x: Any) -> Iterator[bool]:
    mapping = jax.tree.map(lambda _: sys._getframe(1).f_code, 0)
    yield mapping.co_qualname == _private.MAPS_A_TREE
    yield _private.MAPPED_LEAVES in mapping.co_varnames
    names: list[str] = []

    def transpose(_: Any, cotangent: Any) -> tuple[Any]:
        names.extend(frame.f_code.co_name for frame, _ in walk_stack(sys._getframe()))
        return (cotangent,)

    identity = jax.custom_vjp(lambda a: a)
    identity.defvjp(lambda a: (a, None), transpose)
    jax.eval_shape(lambda a: jax.vjp(identity, a)[1](a), x)
    yield any(name.startswith(_private.BACKWARD_PASS) for name in names)


def _rules(pair: DevicePair, x: Any) -> Iterator[bool]:
    def is_seen(f: Callable[..., Any], linear: bool = False) -> bool:
        pull = jax.linear_transpose if linear else lambda f, a: jax.vjp(f, a)[1]
        # A primitive's rule below returns None, which JAX refuses after the hook has seen it.
        with isolated(Recorder()) as recorder, suppress(Exception):
            jax.eval_shape(lambda a: pull(f, a)(a), x)
        return bool(recorder.rule_sites)

    whole, by_argument = jax.custom_jvp(lambda a: a), jax.custom_jvp(lambda a: a)
    whole.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    by_argument.defjvps(lambda tangent, *_: tangent)
    yield from map(is_seen, (whole, by_argument, jax.custom_gradient(lambda a: (a, lambda g: g))))
    for table in _private.RULE_TABLES:
        primitive = Primitive("gradharness_canary")
        primitive.def_abstract_eval(lambda aval: aval)
        getattr(_private.ad, table)[primitive] = lambda *_, **__: None
        yield is_seen(primitive.bind, linear=table not in _private.JVP_TABLES)
        del getattr(_private.ad, table)[primitive]


def _keys(pair: DevicePair, x: Any) -> Iterator[bool]:
    draws = jax.random.uniform, jax.random.bits, partial(jax.random.randint, minval=0, maxval=2)
    steps = list(walk(jax.make_jaxpr(lambda: [f(jax.random.key(0), ()) for f in draws])()))
    yield {s.equation.params["bit_width"] for s in steps if s.name == "random_bits"} == {32}
    yield next(s for s in steps if s.name == "random_seed").equation.invars[0].aval.dtype == "int32"


def _tracing(pair: DevicePair, x: Any) -> Iterator[bool]:
    kept: list[Any] = []
    yield faithful_trace(pair, lambda: kept.append(jnp.negative(x))) is not None
    yield not isinstance(kept[0], jax.core.Tracer)
    yield bool(counting.count_by_running(lambda arrays: [-arrays[0]], [x]))
    if pair.device != "cpu":
        yield faithful_trace(pair, lambda a: jnp.zeros_like(a, device=pair.host), x) is None
