"""The harness's own copies across, which are no events, and nor are their gradients."""

from typing import Any

import jax
from jax._src.lib import xla_client
from jax._src.sharding_impls import SingleDeviceSharding
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradharness.backends.jax.devices import Sides
from gradharness.core.dtypes import HostArray
from gradharness.core.names import Place
from gradharness.core.trees import Array
from gradharness.hooking.recorder import quiet

move_p = Primitive("gradharness_move")


def move(sides: Sides, array: Array, place: Place) -> Array:
    origin = sides.place_of(array) or ("device" if place == "host" else "host")
    return move_p.bind(array, to=sides.at(place), back=sides.at(origin))


def upload(values: HostArray, device: Any, *, weak: bool = False) -> Array:
    """`jax.device_put`, less the generality that is most of its cost for a small array."""
    aval, sharding = jax.typeof(values).update(weak_type=weak), SingleDeviceSharding(device)
    return xla_client.batched_device_put(aval, sharding, [values], [device], True)


def _copy(array: Array, *, to: Any, back: Any) -> Array:
    with quiet():
        return jax.device_put(array, to)


move_p.def_impl(_copy)
move_p.def_abstract_eval(lambda aval, **_: aval)
ad.deflinear2(move_p, lambda g, _, *, to, back: [move_p.bind(g, to=back, back=to)])
batching.defvectorized(move_p)
# A compiled program lives on one device, so inside one there is nowhere to move to.
mlir.register_lowering(move_p, lambda _context, array, **_: [array])
