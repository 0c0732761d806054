"""What may vary between the draws of a case, and how a draw becomes a case with fixed values."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.random import Generator

from gradharness.cases.build.input_values import conformed, drawn, generator
from gradharness.cases.build.problem import resized
from gradharness.cases.schema import inputs
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.consistency import fits
from gradharness.cases.schema.inputs import ArraySpec, Spec, StructSpec
from gradharness.cases.schema.ranks import evened, uneven_axes
from gradharness.cases.schema.sections import Pattern
from gradharness.core.dtypes import HostArray, is_complex
from gradharness.core.names import Layout

_FEWEST_AXES: dict[Layout, int] = {
    "contiguous": 0,
    "transposed": 2,
    "channels_last": 3,
    "strided": 1,
    "broadcast": 1,
}
_COMBINATIONS = 256  # of the constants' choices
_ELEMENTS = 2**20  # per draw, unless the example is about as large; more would be slow


class Signature(NamedTuple):
    """The part of a draw that a compiler specialises on. Choices are indices, simplest first."""

    sizes: tuple[int, ...]
    dtype: int = 0
    container: int = 0
    constants: int = 0  # one combination of the constants' choices


class Contents(NamedTuple):
    """The rest of a draw: for each array, the index of a layout and of a kind of values."""

    layouts: tuple[int, ...]
    patterns: tuple[int, ...]


@dataclass(frozen=True)
class Draw:
    signature: Signature
    contents: Contents
    seed: int


class Space:
    def __init__(
        self, case: Case, dims: list[str], *, has_layouts: bool, equal_shards: bool = False
    ) -> None:
        self.case, self.arrays, fuzz = case, case.arrays, case.fuzz
        self.dims = {name: case.fuzzed_sizes(name) for name in dims}
        # The dims that the case sets no upper bound for, which also get a few larger sizes.
        self.unbounded = [name for name in dims if _is_unbounded(case, name)]
        self._mesh = case.mesh if equal_shards else None
        axes = max((len(s.drawn_shape(case.sizes)) for s in self.arrays.values()), default=0)
        self.layouts: list[Layout] = [
            layout
            for layout, fewest in _FEWEST_AXES.items()
            if has_layouts and fewest <= axes and layout in (fuzz.layouts or _FEWEST_AXES)
        ] or ["contiguous"]
        self.patterns: list[Pattern] = [
            pattern for pattern in get_args(Pattern) if pattern in (fuzz.values or [pattern])
        ]
        # None stands for what the case itself says.
        self.dtypes = [None, *(fuzz.dtypes or ())]
        self.containers = [None, *(fuzz.containers or ())]
        self.constants = _combinations(case)
        self._most_elements = max(_ELEMENTS, 16 * self._elements(case.sizes))

    def admits(self, sizes: tuple[int, ...]) -> bool:
        """Return whether these sizes can be drawn: a shape `[n - 2]` rules out n = 1."""
        dims = self._dims(sizes)
        if self._mesh and any(uneven_axes(self._mesh, self.arrays, dims)):
            return False
        return fits(self.case, dims) and self.elements(sizes) <= self._most_elements

    def elements(self, sizes: tuple[int, ...]) -> int:
        return self._elements(self._dims(sizes))

    def _dims(self, sizes: tuple[int, ...]) -> dict[str, int]:
        dims = self.case.sizes | dict(zip(self.dims, sizes, strict=True))
        return with_equal_shards(self.case, dims) if self._mesh else dims

    def variant(self, draw: Draw) -> Case:
        """Return the case with the sizes, containers, layouts and values of this draw."""
        case = resized(self.case, self._dims(draw.signature.sizes))
        constants = self.constants[draw.signature.constants]
        choices = dict(zip(self.arrays, zip(*draw.contents, strict=True), strict=True))
        dtype, container = (
            self.dtypes[draw.signature.dtype],
            self.containers[draw.signature.container],
        )

        def change(path: str, spec: Spec) -> Spec:
            if isinstance(spec, StructSpec) and container and _can_become(spec, container):
                return spec.model_copy(update={"struct": container})
            if path in constants:
                return spec.model_copy(update={"const": constants[path]})
            if not isinstance(spec, ArraySpec):
                return spec
            layout, pattern = self.layouts[choices[path][0]], self.patterns[choices[path][1]]
            applies = _FEWEST_AXES[layout] <= len(spec.drawn_shape(case.sizes))
            update: dict[str, Any] = {"layout": layout if applies else "contiguous"}
            if dtype and spec.inexact and (is_complex(dtype) or not is_complex(spec.dtype)):
                update["dtype"] = dtype
            spec = spec.model_copy(update=update)
            if spec.shape is None or 0 in spec.drawn_shape(case.sizes):
                return spec
            value = patterned(path, spec, case.sizes, pattern, draw.seed)
            return spec.model_copy(update={"value": value})

        return case.model_copy(update={"inputs": inputs.rewritten(case.inputs, change)})

    def _elements(self, dims: dict[str, int]) -> int:
        return sum(math.prod(spec.drawn_shape(dims)) for spec in self.arrays.values())


def _is_unbounded(case: Case, name: str) -> bool:
    stated = case.dims[name].max, getattr(case.fuzz.dims.get(name), "max", None)
    return stated == (None, None) and name not in case.ranks


def with_equal_shards(case: Case, dims: Mapping[str, int]) -> dict[str, int]:
    """Round the dims so that each rank's shard is as long as the others', as JAX requires."""
    mesh = case.mesh
    most = {name: case.fuzzed_sizes(name)[-1] for name in dims if not _is_unbounded(case, name)}
    return evened(mesh, case.arrays, dims, most) if mesh else dict(dims)


def _combinations(case: Case) -> list[dict[str, Any]]:
    """Return values for the constants: the example's, then one changed, then two, and so on."""
    choices, combinations = case.choices, []
    changed = (c for n in range(len(choices) + 1) for c in itertools.combinations(choices, n))
    for paths in itertools.islice(changed, _COMBINATIONS):
        others = [
            [v for v in choices[p].choices or () if repr(v) != repr(choices[p].const)]
            for p in paths
        ]
        products = itertools.islice(itertools.product(*others), _COMBINATIONS)
        combinations += [dict(zip(paths, values, strict=True)) for values in products]
    return combinations[:_COMBINATIONS]


def _can_become(spec: StructSpec, container: str) -> bool:
    if spec.struct in inputs.SEQUENCES:
        return container in inputs.SEQUENCES
    named = spec.struct in inputs.NAMED_CONTAINERS and container in inputs.NAMED_CONTAINERS
    return named and all(spec.can_hold(container, name) for name in spec.children)


def patterned(
    path: str, spec: ArraySpec, dims: Mapping[str, int], pattern: Pattern, seed: int
) -> HostArray:
    """Draw values of a kind at which gradients tend to be wrong, within the range and domain."""
    rng = generator(seed, path)
    values = drawn(spec, dims, rng)
    if pattern == "ties":
        values = _tied(values, spec, dims, seed, rng)
    elif values.size and (pattern == "zeros" or (spec.inexact and pattern in _CHANGES)):
        changed = _CHANGES[pattern](values, rng)
        values = np.where(within(changed, spec.bounds(dims)), changed, values)
    return conformed(values, spec, dims)


def within(values: HostArray, bounds: tuple[float, float] | None) -> HostArray:
    low, high = bounds or (-np.inf, np.inf)
    parts = np.stack([values.real, values.imag] if np.iscomplexobj(values) else [values])
    return np.asarray(((low <= parts) & (parts < high)).all(axis=0))


def _tied(
    values: HostArray, spec: ArraySpec, dims: Mapping[str, int], seed: int, rng: Generator
) -> HostArray:
    """Repeat a few values. Inputs with the same range share them, and so tie with each other."""
    if not values.size:
        return values
    pool = drawn(spec.model_copy(update={"shape": [3]}), dims, generator(seed, ""))
    used = min(max(values.size // 3, 1), int(rng.integers(2, 4)))
    return np.asarray(pool[rng.permutation(values.size) % used].reshape(values.shape))


def _with_zeros(values: HostArray, rng: Generator) -> HostArray:
    """Set one, a few or most of the elements to zero, or a whole row."""
    zero = np.asarray(rng.random(values.shape) < rng.choice([0, 0.25, 0.6]))
    index = tuple(rng.integers(n) for n in values.shape)
    zero[index[:-1] if rng.random() < 0.25 else index] = True
    return np.where(zero, 0, values)


def _enlarged(values: HostArray, rng: Generator) -> HostArray:
    """Multiply by 16, and put one element at each end where `exp` overflows in float32."""
    large = np.array(values * 16)
    ends = rng.permutation([-1, 1]) * rng.uniform(96, 128, 2)
    chosen = rng.permutation(large.size)[:2]
    large.flat[chosen] = ends[: len(chosen)]
    return large


_CHANGES: dict[Pattern, Callable[[HostArray, Generator], HostArray]] = {
    "zeros": _with_zeros,
    "whole": lambda values, _: np.round(values * 1.5),
    "negative": lambda values, _: np.where(values.real > 0, -values, values),
    "positive": lambda values, _: np.where(values.real < 0, -values, values),
    "small": lambda values, _: values / 256,
    "large": _enlarged,
}
