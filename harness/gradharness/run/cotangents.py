"""The cotangents that gradients are pulled back from: each kind that has broken backward rules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradharness.core.dtypes import HostArray, is_complex
from gradharness.core.leaves import Leaf
from gradharness.core.names import Layout
from gradharness.run.observe import CotangentMaker, Fetched

# Both signs, below and above 1, never near 0 nor at 1, and with every bit of their dtype in use.
_SIZES = np.geomspace(0.5, 2.5, 130)[1:-1]
_SIGNED = np.concatenate([_SIZES, -_SIZES])
_OUTPUTS_TRIED_ALONE = 4


@dataclass(frozen=True)
class Kind:
    name: str  # completes "for ..."
    make: CotangentMaker = field(compare=False)


def signed(seed: int) -> CotangentMaker:
    def make(outputs: Sequence[Fetched]) -> list[Leaf]:
        rng = np.random.default_rng([seed, 1])

        def draw(output: Fetched) -> HostArray:
            values = _SIGNED.take(rng.integers(256, size=output.value.size, dtype=np.uint8))
            values[:1] = -1 - np.abs(values[:1])  # Even a scalar shows an abs or a clip.
            return values.reshape(output.info.shape)

        return [
            _for(y, draw(y) + 1j * draw(y) if is_complex(y.info.dtype) else draw(y))
            for y in outputs
        ]

    return make


def one_hot(seed: int) -> CotangentMaker:
    """What indexing one element of each output sends back."""
    rng_seed = [seed, 2]

    def values(output: Fetched) -> HostArray:
        hot = np.zeros(output.info.shape, np.float32)
        if hot.size:
            hot.flat[np.random.default_rng(rng_seed).integers(hot.size)] = 1
        return hot

    return _each(values)


def constant(value: float) -> CotangentMaker:
    return _each(lambda output: np.full(output.info.shape, value, np.float32))


def only(path: str, make: CotangentMaker) -> CotangentMaker:
    """Every other output is left unused."""
    return lambda outputs: [leaf if leaf and leaf.path == path else None for leaf in make(outputs)]


def laid_out(layout: Layout, make: CotangentMaker) -> CotangentMaker:
    return lambda outputs: [leaf and replace(leaf, layout=layout) for leaf in make(outputs)]


def further_kinds(outputs: Sequence[Fetched], seed: int, *, thrifty: bool) -> Iterator[Kind]:
    """What to try after the signed cotangent, for these inexact outputs."""
    several = any(output.value.size > 1 for output in outputs)
    if several:
        yield Kind("a one-hot cotangent", one_hot(seed))
    if thrifty:
        return
    yield CONSTANT
    yield Kind("a cotangent of zeros", constant(0))
    yield from each_output_alone(outputs, seed)


def each_output_alone(outputs: Sequence[Fetched], seed: int) -> Iterator[Kind]:
    if len(outputs) > 1:
        for output in [*outputs[:-1][: _OUTPUTS_TRIED_ALONE - 1], outputs[-1]]:
            yield Kind(f"{output.path} as the only output used", only(output.path, signed(seed)))


def _each(values: Callable[[Fetched], HostArray]) -> CotangentMaker:
    return lambda outputs: [_for(output, values(output)) for output in outputs]


def _for(output: Fetched, values: HostArray) -> Leaf:
    """Zero where the output is not finite: there is no derivative to ask for."""
    finite = np.isfinite(output.value)
    return output.as_leaf(values if finite.all() else np.where(finite, values, 0))


CONSTANT = Kind("a constant cotangent", constant(1.5))
ONES = Kind("a cotangent of ones", constant(1))
