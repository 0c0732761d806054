"""Putting an array together from what the ranks hold of it."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from gradharness.backends.distributed import Parts, combined, joined
from gradharness.core.dtypes import HostArray
from gradharness.core.ranks import Placement


def axes_where(parts: Parts, kind: str) -> list[str]:
    """Return the axes of the mesh, of more than one rank, that have this kind of placement."""
    pairs = zip(parts.mesh.items(), parts.placements, strict=True)
    return [name for (name, size), placement in pairs if placement.kind == kind and size > 1]


def whole(
    parts: Parts, replica: Mapping[str, int] | None = None, summed: Collection[str] = ()
) -> HostArray:
    """Return the array as one replica has it, by default the first, or `summed` over some axes."""
    names = list(parts.mesh)

    def join(axis: int, group: Sequence[HostArray]) -> HostArray:
        placement = Placement("partial") if names[axis] in summed else parts.placements[axis]
        return np.asarray(combined(np, placement, group[(replica or {}).get(names[axis], 0) :]))

    return joined(list(parts.values.values()), list(parts.mesh.values()), join)


def other_replicas(parts: Parts) -> Iterator[tuple[tuple[int, int], HostArray]]:
    """Yield each replica that differs from the first, after the two ranks that differ most."""
    axes, ranks = axes_where(parts, "replicate"), _grid(parts)
    for indices in itertools.product(*(range(parts.mesh[name]) for name in axes)):
        replica = dict(zip(axes, indices, strict=True))
        first = ranks[tuple(0 if name in axes else slice(None) for name in parts.mesh)]
        other = ranks[tuple(replica.get(name, slice(None)) for name in parts.mesh)]
        gaps = {
            (int(a), int(b)): _gap(parts.values[a], parts.values[b])
            for a, b in zip(np.ravel(first), np.ravel(other), strict=True)
        }
        if any(gaps.values()):
            yield max(gaps, key=gaps.__getitem__), whole(parts, replica)


def is_alike_along(parts: Parts, axis: str) -> bool:
    """Return whether the ranks along an axis hold the same numbers, which are not all zero."""
    groups = np.moveaxis(_grid(parts), list(parts.mesh).index(axis), -1)
    return any(value.any() for value in parts.values.values()) and not any(
        _gap(parts.values[group[0]], parts.values[rank])
        for group in groups.reshape(-1, parts.mesh[axis])
        for rank in group[1:]
    )


def _grid(parts: Parts) -> HostArray:
    return np.array(list(parts.values)).reshape(tuple(parts.mesh.values()))


def _gap(one: HostArray, other: HostArray) -> float:
    if one.shape != other.shape:
        return np.inf
    differ = (one != other) & ((one == one) | (other == other))  # A NaN equals a NaN here.
    gaps = np.abs(one[differ].astype(complex) - other[differ])
    return float(np.nan_to_num(gaps, nan=np.inf).max(initial=0))
