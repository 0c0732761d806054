"""The cotangents to try: one of each kind that is known to break backward rules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradharness.core.dtypes import HostArray, is_complex
from gradharness.core.leaves import Leaf
from gradharness.oracle.coordinates import Stream
from gradharness.run.observe import CotangentMaker, Fetched

# Both signs, below and above 1, never near 0 nor at 1, and with every bit of their dtype in use.
_SIZES = np.geomspace(0.5, 2.5, 130)[1:-1]
_SIGNED = np.concatenate([_SIZES, -_SIZES])
_OUTPUTS_TRIED_ALONE = 4


@dataclass(frozen=True)
class CotangentKind:
    name: str  # completes "for ..."
    make: CotangentMaker = field(compare=False)


def random(seed: int) -> CotangentMaker:
    """Make the random cotangent that every first run uses."""

    def make(outputs: Sequence[Fetched]) -> list[Leaf]:
        rng = Stream.COTANGENT.generator(seed)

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
    """Make the cotangent that indexing one element of each output sends back."""

    def values(output: Fetched) -> HostArray:
        hot = np.zeros(output.info.shape, np.float32)
        if hot.size:
            hot.flat[Stream.ONE_HOT.generator(seed).integers(hot.size)] = 1
        return hot

    return _each(values)


def constant(value: float) -> CotangentMaker:
    return _each(lambda output: np.full(output.info.shape, value, np.float32))


def scaled(cotangents: Mapping[str, Leaf], factor: float) -> dict[str, Leaf]:
    """Return the cotangents times a factor, in 64 bits so that the product is not rounded."""
    wide = (leaf.widened() for leaf in cotangents.values())
    return {leaf.path: leaf.holding(leaf.value * factor) for leaf in wide}


def with_last_at_one(make: CotangentMaker) -> CotangentMaker:
    return lambda outputs: [*make(outputs)[:-1], *constant(1)(outputs[-1:])]


def _only(path: str, make: CotangentMaker) -> CotangentMaker:
    """Make a cotangent for one output, and leave the others unused."""
    return lambda outputs: [leaf if leaf and leaf.path == path else None for leaf in make(outputs)]


def further_kinds(outputs: Sequence[Fetched], seed: int, *, quick: bool) -> Iterator[CotangentKind]:
    """Yield the kinds to try after the random cotangent, for these inexact outputs."""
    several = any(output.value.size > 1 for output in outputs)
    if several:
        yield CotangentKind("a one-hot cotangent", one_hot(seed))
    if quick:
        return
    yield CONSTANT
    yield CotangentKind("a cotangent of zeros", constant(0))
    yield from each_output_alone(outputs, seed)


def each_output_alone(outputs: Sequence[Fetched], seed: int) -> Iterator[CotangentKind]:
    if len(outputs) > 1:
        for output in [*outputs[:-1][: _OUTPUTS_TRIED_ALONE - 1], outputs[-1]]:
            yield CotangentKind(
                f"{output.path} as the only output used", _only(output.path, random(seed))
            )


def _each(values: Callable[[Fetched], HostArray]) -> CotangentMaker:
    return lambda outputs: [_for(output, values(output)) for output in outputs]


def _for(output: Fetched, values: HostArray) -> Leaf:
    """Return the cotangent, with zeros where the output is not finite and so has no derivative."""
    finite = np.isfinite(output.value)
    return output.as_leaf(values if finite.all() else np.where(finite, values, 0))


CONSTANT = CotangentKind("a constant cotangent", constant(1.5))
ONES = CotangentKind("a cotangent of ones", constant(1))
