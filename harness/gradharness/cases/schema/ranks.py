"""The keys `ranks` and `placements`. Each axis of the mesh is a dim, so that fuzzing draws it."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import WithJsonSchema

from gradharness.cases.errors import Invalid, shown
from gradharness.cases.schema.field_types import PythonName, Several
from gradharness.cases.schema.inputs import ArraySpec
from gradharness.cases.schema.sizes import Size, dims_in, resolve
from gradharness.core.ranks import UNNAMED, AxisType, Ranks, read_placements

MeshAxes = Annotated[
    Several[PythonName], WithJsonSchema({"type": ["integer", "string", "array", "object"]})
]
_FUZZED_RANKS, _FUZZED_ALONG_EACH_AXIS = 4, 3


def with_axes_as_dims(case: Any) -> Any:
    """Rewrite `ranks: 2`, or `ranks: {dp: 2, tp: 2}`, as new dims and a list of their names."""
    given = case.get("ranks") if isinstance(case, dict) else None
    if given is None or isinstance(given, str | list):
        return case
    mesh, dims = given if isinstance(given, dict) else {UNNAMED: given}, case.get("dims") or {}
    if not isinstance(dims, dict):
        return case
    most = _FUZZED_RANKS if len(mesh) == 1 else _FUZZED_ALONG_EACH_AXIS
    for name, size in mesh.items():
        if type(size) is not int or size < 1:
            raise Invalid(f"expected a number of ranks, 1 or more, got {shown(size)}", "ranks")
        if name in dims:
            raise Invalid(f"{name} is a dim already: write ranks: [{name}]", "ranks")
        dims = dims | {name: {"default": size, "max": max(size, most)}}
    return case | {"dims": dims, "ranks": list(mesh)}


def ranks_of(mesh: Mapping[str, int], placements: Mapping[str, Any], axis_type: AxisType) -> Ranks:
    read = {}
    for name, given in placements.items():
        try:
            read[name] = read_placements(given, list(mesh))
        except ValueError as error:
            raise Invalid(str(error), "placements", name) from None
    return Ranks(mesh, read, axis_type)


def uneven_axes(
    ranks: Ranks, arrays: Mapping[str, ArraySpec], dims: Mapping[str, int]
) -> Iterator[tuple[Size, int]]:
    """Yield each size that is sharded unequally at these dims, and among how many ranks."""
    for path, spec in arrays.items():
        shape = spec.shape or spec.drawn_shape(dims)
        for axis, size in enumerate(shape):
            count = math.prod(
                dims[name]
                for name, placement in zip(ranks.mesh, ranks.of(path), strict=True)
                if placement.kind == "shard" and placement.axis % len(shape) == axis
            )
            if resolve(size, dims) % count:
                yield size, count


def evened(
    ranks: Ranks, arrays: Mapping[str, ArraySpec], dims: Mapping[str, int], most: Mapping[str, int]
) -> dict[str, int]:
    """Return nearby dims at which all shards are equal, if there are any up to `most`."""
    dims = dict(dims)

    def count_uneven(name: str, value: int) -> int:
        return sum(name in dims_in(s) for s, _ in uneven_axes(ranks, arrays, dims | {name: value}))

    reach = math.prod(dims[name] for name in ranks.mesh)
    for name in (name for name in dims if name not in ranks.mesh):
        larger = range(dims[name], min(dims[name] + reach, most.get(name, sys.maxsize) + 1))
        smaller = range(dims[name] - 1, max(dims[name] - reach, 0), -1)
        dims[name] = min([dims[name], *larger, *smaller], key=lambda n: count_uneven(name, n))
    return dims
