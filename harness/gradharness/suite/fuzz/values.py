"""The values at which gradients tend to be wrong, within an input's range and domain."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.random import Generator

from gradharness.cases.drawing import conformed, drawn, generator
from gradharness.cases.inputs import ArraySpec
from gradharness.cases.parts import Pattern
from gradharness.core.dtypes import HostArray


def patterned(
    path: str, spec: ArraySpec, dims: Mapping[str, int], pattern: Pattern, seed: int
) -> HostArray:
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
    """A few values, each used at least twice. Inputs with one range share them, and so tie too."""
    if not values.size:
        return values
    pool = drawn(spec.model_copy(update={"shape": [3]}), dims, generator(seed, ""))
    used = min(max(values.size // 3, 1), int(rng.integers(2, 4)))
    return np.asarray(pool[rng.permutation(values.size) % used].reshape(values.shape))


def _with_zeros(values: HostArray, rng: Generator) -> HostArray:
    """One, a few or most of the elements, or a whole row."""
    zero = np.asarray(rng.random(values.shape) < rng.choice([0, 0.25, 0.6]))
    index = tuple(rng.integers(n) for n in values.shape)
    zero[index[:-1] if rng.random() < 0.25 else index] = True
    return np.where(zero, 0, values)


_CHANGES: dict[Pattern, Callable[[HostArray, Generator], HostArray]] = {
    "zeros": _with_zeros,
    "whole": lambda values, _: np.round(values * 1.5),
    "negative": lambda values, _: np.where(values.real > 0, -values, values),
    "positive": lambda values, _: np.where(values.real < 0, -values, values),
    "small": lambda values, _: values / 256,
    "large": lambda values, _: values * 16,
}
