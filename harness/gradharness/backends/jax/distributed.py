"""JAX as an `Engine`. f takes whole arrays that lie on a mesh, and does its own `shard_map`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gradharness.backends.distributed import Call, Parts, RankLog, ndims_of
from gradharness.backends.jax import collectives, meshes
from gradharness.backends.jax.devices import devices_on
from gradharness.backends.jax.meshes import Spread
from gradharness.backends.protocol import Arrays, Backend, FlatFunction
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.ranks import GRADIENT, REPLICATE, UNNAMED, Placement, Placements, Ranks
from gradharness.core.trees import Array, flatten


def placed(backend: Backend, leaves: Sequence[Leaf], ranks: Ranks) -> Sequence[Leaf]:
    """Give each leaf its sharding. The mesh is set around f only if the user named its axes."""
    for name, placements in ranks.placements.items():
        if name.endswith(GRADIENT) or any(p.kind == "partial" for p in placements):
            raise ValueError(
                f"placements of {name}: in JAX f takes and returns whole arrays, so each is either "
                "replicate or shard(axis), and so is its gradient"
            )
    devices = _devices(backend, ranks.count)
    types = (AxisType.Explicit if ranks.axis_type == "explicit" else AxisType.Auto,)
    grid = np.array(devices).reshape(tuple(ranks.mesh.values()))
    mesh = Mesh(grid, tuple(ranks.mesh), axis_types=types * grid.ndim)
    current = None if UNNAMED in ranks.mesh else mesh

    def spread(leaf: Leaf) -> Spread:
        if not (stated := ranks.stated(leaf.path)):
            return Spread(getattr(leaf.sharding, "named", None), devices, current)
        spec = _spec(leaf.path, leaf.value.shape, stated, ranks)
        return Spread(NamedSharding(mesh, spec), devices, current)

    return [replace(leaf, sharding=spread(leaf)) for leaf in leaves]


def _devices(backend: Backend, count: int) -> tuple[Any, ...]:
    own = devices_on("cuda" if backend.device == "cuda" else "cpu")
    if len(own) >= count:
        return tuple(own[:count])
    if backend.device == "cuda":
        raise Unsupported(f"the mesh has {count} devices, and JAX sees only {len(own)} GPU")
    return meshes.simulated_devices(count)


def _spec(path: str, shape: Sequence[int], placements: Placements, ranks: Ranks) -> Any:
    names: list[tuple[str, ...]] = [() for _ in shape]
    for name, placement in zip(ranks.mesh, placements, strict=True):
        if placement.kind == "shard":
            names[placement.axis] += (name,)
    for axis, size in enumerate(shape):
        if size % (count := math.prod(ranks.mesh[name] for name in names[axis])):
            raise ValueError(
                f"axis {axis} of {path} has {size} elements, which JAX cannot share equally among "
                f"{count} devices"
            )
    return PartitionSpec(*(each or None for each in names))


def on_ranks(backend: Backend, call: Call, leaves: Sequence[Leaf], ranks: Ranks) -> Call:
    """Lay each output out as stated, and so its cotangent too."""
    if not any(name.startswith("output") for name in ranks.placements):
        return call
    spread = leaves[0].sharding
    assert isinstance(spread, Spread)
    grid = np.array(spread.listed).reshape(tuple(ranks.mesh.values()))
    mesh = spread.current or Mesh(grid, tuple(ranks.mesh))

    def laid_out(path: str, y: Array) -> Array:
        if not (stated := ranks.stated(path)):
            return y
        if jax.typeof(y).sharding.mesh.explicit_axes and not spread.current:
            return y  # It is on a mesh of f's own, whose axes have other names.
        return _moved(y, NamedSharding(mesh, _spec(path, y.shape, stated, ranks)))

    def function(arrays: Arrays) -> Any:
        outputs = flatten(call(arrays), backend, "output")
        ranks.verify_outputs(ndims_of(outputs))
        return outputs.rebuild(list(map(laid_out, outputs.paths, outputs.arrays)))

    return function


def on_one_device(call: Call) -> Call:
    """Replicate explicitly sharded arguments, on which plain code would be ambiguous."""

    def whole(array: Array) -> Array:
        mesh = jax.typeof(array).sharding.mesh
        return _moved(array, meshes.replicated(mesh)) if mesh.explicit_axes else array

    return lambda arrays: call(list(map(whole, arrays)))


def _moved(array: Array, sharding: Any) -> Array:
    move = jax.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
    return move(array, sharding)


def logged(
    both_passes: Callable[[Arrays], tuple[Arrays, Arrays]],
    forward: FlatFunction,
    leaves: Sequence[Leaf],
    output_paths: Sequence[str],
    arrays: Arrays,
) -> RankLog:
    outputs, gradients = both_passes(arrays)
    inputs = {leaf.path: array for leaf, array in zip(leaves, arrays, strict=False) if leaf.grad}
    log = RankLog(_parts(output_paths, outputs), _parts(list(inputs), gradients))
    log.doubled_sums = collectives.sums_of_sums(forward, arrays[: len(leaves)])
    for at, ((path, x), g) in enumerate(zip(inputs.items(), gradients, strict=True)):
        if meshes.spread_of(x) and not x.sharding.is_equivalent_to(g.sharding, x.ndim):
            how = f"{_layout(g)}, but {path} is {_layout(x)}"
            log.misplaced[path] = how, collectives.line_that_places(both_passes, arrays, at)
    return log


def _layout(array: Array) -> str:
    if array.sharding.is_fully_replicated:
        return "replicated" if len(array.devices()) > 1 else "on one device"
    return f"sharded as {getattr(array.sharding, 'spec', array.sharding)}"


def _parts(paths: Sequence[str], arrays: Arrays) -> dict[str, Parts]:
    pairs = zip(paths, arrays, strict=True)
    return {path: _parts_of(array) for path, array in pairs if meshes.spread_of(array)}


def _parts_of(array: Array) -> Parts:
    mesh, spec = array.sharding.mesh, array.sharding.spec
    # In the order of the spec, which is that in which an axis of the array is divided.
    placements = {
        name: Placement("shard", axis)
        for axis, names in enumerate(spec)
        for name in (names if isinstance(names, tuple) else [names])
        if name is not None
    }
    placements |= {name: REPLICATE for name in mesh.axis_names if name not in placements}
    order = [mesh.axis_names.index(name) for name in placements]
    numbers = np.arange(mesh.size).reshape(mesh.devices.shape).transpose(order).flat
    held = {shard.device: shard.data for shard in array.addressable_shards}
    dtype = np.float32 if array.dtype == jax.numpy.bfloat16 else None
    return Parts(
        {name: mesh.shape[name] for name in placements},
        tuple(placements.values()),
        {int(rank): np.array(held[mesh.devices.flat[rank]], dtype) for rank in numbers},
    )
