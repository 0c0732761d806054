"""A mesh of ranks, and how each array is placed on it. The terms are those of torch's DTensor."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from gradharness.core.names import lies_in

AxisType: TypeAlias = Literal["auto", "explicit"]

UNNAMED = "ranks"  # the one axis of a mesh that is given as a number
GRADIENT = ".grad"  # after a path, it names the array's gradient, or an output's cotangent
MOST_RANKS = 64


class Placement(NamedTuple):
    """What the ranks along one axis of a mesh hold of an array."""

    kind: Literal["replicate", "shard", "partial"] = "replicate"
    axis: int = 0  # of the array, for "shard"
    mean: bool = False  # for "partial": the array is the mean of the parts, not their sum

    def __str__(self) -> str:
        detail = f"({self.axis})" if self.kind == "shard" else "(avg)" if self.mean else ""
        return self.kind + detail


REPLICATE = Placement()
Placements: TypeAlias = tuple[Placement, ...]  # one for each axis of the mesh


def read_placement(given: object) -> Placement:
    """Read "shard(1)" and the like, or the `repr` of one of DTensor's classes."""
    text = re.sub(r"\s|dim=", "", given if isinstance(given, str) else repr(given)).casefold()
    if text in ("replicate", "replicate()"):
        return REPLICATE
    if shard := re.fullmatch(r"shard\((-?[0-9]{1,2})\)", text):
        return Placement("shard", int(shard[1]))
    if partial := re.fullmatch(r"partial(\((sum|avg)?\))?", text):
        return Placement("partial", mean=partial[2] == "avg")
    raise ValueError(f"expected replicate, shard(axis), partial or partial(avg), got {given!r}")


def read_placements(given: object, axes: list[str]) -> Placements:
    """Read one placement, a list with one for each axis, or a mapping from some of the axes."""
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in axes]:
            raise ValueError(f"{unknown[0]!r} is not an axis of the mesh ({', '.join(axes)})")
        given = [given.get(name, "replicate") for name in axes]
    each = given if isinstance(given, list | tuple) else [given]
    if len(each) != len(axes):
        raise ValueError(
            f"expected a placement for each axis of the mesh ({', '.join(axes)}), got {given!r}"
        )
    return tuple(map(read_placement, each))


@dataclass(frozen=True)
class Ranks:
    mesh: Mapping[str, int]  # the size of each axis; ranks count along the last one first
    placements: Mapping[str, Placements] = field(default_factory=dict)  # by path, as stated
    axis_type: AxisType = "auto"  # for JAX

    @property
    def count(self) -> int:
        return math.prod(self.mesh.values())

    def stated(self, path: str, suffix: str = "") -> Placements | None:
        """Return what is stated for this array, or for the innermost container of it."""
        names = [
            name
            for name in self.placements
            if name.endswith(GRADIENT) == bool(suffix) and lies_in(path, name.removesuffix(suffix))
        ]
        return self.placements[max(names, key=len)] if names else None

    def of(self, path: str) -> Placements:
        return self.stated(path) or (REPLICATE,) * len(self.mesh)

    def of_gradient(self, path: str) -> Placements:
        """Each term of a sum has the whole sum's gradient. Otherwise it is placed as the array."""
        usual = tuple(REPLICATE if p.kind == "partial" else p for p in self.of(path))
        return self.stated(path, GRADIENT) or usual

    def verify_inputs(self, ndims: Mapping[str, int]) -> None:
        """Raise `ValueError` if the placements do not fit the inputs, which have these axes."""
        for name in (name.removesuffix(GRADIENT) for name in self.placements):
            if not lies_in(name, "output") and not any(lies_in(path, name) for path in ndims):
                known = ", ".join([*list(ndims)[:20], "output"])
                raise ValueError(f"placements names {name!r}, but the arrays are {known}")
        for path, ndim in ndims.items():
            self._verify_shape(path, ndim)

    def verify_outputs(self, ndims: Mapping[str, int]) -> None:
        """Raise `ValueError` if what is stated of the outputs does not fit them."""
        for name in (name.removesuffix(GRADIENT) for name in self.placements):
            if lies_in(name, "output") and not any(lies_in(path, name) for path in ndims):
                raise ValueError(f"placements names {name}, but f returns {', '.join(ndims)}")
        for path, ndim in ndims.items():
            self._verify_shape(path, ndim)

    def _verify_shape(self, path: str, ndim: int) -> None:
        """Raise `ValueError` if the array is to be sharded along an axis that it lacks."""
        for placement in (*self.of(path), *self.of_gradient(path)):
            if placement.kind == "shard" and not -ndim <= placement.axis < ndim:
                axes = "1 axis" if ndim == 1 else f"{ndim} axes"
                raise ValueError(f"{path} has {axes}, so it cannot be placed as {placement}")
