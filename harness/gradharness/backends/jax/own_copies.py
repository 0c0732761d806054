"""Our own copies between host and device, which neither our guards nor JAX's should see."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradharness.backends.jax import _private
from gradharness.backends.jax.devices import DevicePair
from gradharness.core.dtypes import HostArray
from gradharness.core.names import Place
from gradharness.core.trees import Array
from gradharness.hooking.patching import SharedPatch, patched
from gradharness.hooking.recorder import quiet

move_p = Primitive("gradharness_move")  # A primitive, so that the gradient's copy is ours too.
# JAX uploads a 0 to make the gradient of an unused input, which the user did not ask for.
zeros_allowed = SharedPatch(
    lambda: [patched(_private.ad, "instantiate_zeros", jax.transfer_guard("allow"))]
)


def move(pair: DevicePair, array: Array, place: Place) -> Array:
    origin = pair.place_of(array) or ("device" if place == "host" else "host")
    return move_p.bind(array, to=pair.at(place), back=pair.at(origin))


def upload(values: HostArray, device: Any, *, weak: bool = False) -> Array:
    """Do what `jax.device_put` does, without the dispatch that is most of its cost."""
    aval, sharding = (
        jax.typeof(values).update(weak_type=weak),
        _private.SingleDeviceSharding(device),
    )
    with jax.transfer_guard_host_to_device("allow"):
        return _private.xla_client.batched_device_put(aval, sharding, [values], [device], True)


def upload_to_mesh(values: HostArray, spread: Any, *, weak: bool = False) -> Array:
    """Shard the values as `spread` says, or else leave them free to follow whatever mesh f uses."""
    sharding = spread.with_axes(values.ndim) if spread and spread.named else None
    with quiet(), jax.transfer_guard("allow"):
        return jax.device_put(values.item() if weak and not values.ndim else values, sharding)


def _copy(array: Array, *, to: Any, back: Any) -> Array:
    with quiet(), jax.transfer_guard("allow"):
        return jax.device_put(array, to)


move_p.def_impl(_copy)
move_p.def_abstract_eval(lambda aval, **_: aval)
ad.deflinear2(move_p, lambda g, _, *, to, back: [move_p.bind(g, to=back, back=to)])
batching.defvectorized(move_p)
# A compiled program runs on one device, so inside one the copy does nothing.
mlir.register_lowering(move_p, lambda _context, array, **_: [array])
