"""Choose the draws of a fuzz item: edge-case sizes first, then sizes from Hypothesis."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from random import Random

from hypothesis import strategies as st

from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.space import Contents, Draw, Signature, Space

# The default budget covers every edge case and a few more signatures, within these bounds.
_FEWEST_DRAWS, _MOST_DRAWS, _BEYOND_EDGES = 64, 160, 8
_MOST_POINTS = 2000  # All are drawn before anything runs. A larger budget repeats them.
# One element more than a whole number of blocks, for kernels with blocks of 32 or 64.
_PAST_BLOCKS = (65, 33)
_FEW_ELEMENTS = 2**13
_EDGE_CONSTANTS = 24  # combinations of constants that are tried at the example's sizes
Sizes = tuple[int, ...]


def plan(space: Space, seed: int, budget: int | None, *, compiles: bool) -> list[Draw]:
    """Return the draws. A backend that compiles each signature gets fewer, with more draws each."""
    per_signature = 4 if compiles else 2
    edges = _edge_signatures(space)
    if budget is None:
        budget = min(max(per_signature * (len(edges) + _BEYOND_EDGES), _FEWEST_DRAWS), _MOST_DRAWS)
    # The example's sizes are known to be valid, so they get every layout and kind of values.
    sweep = min(max(len(space.layouts), len(space.patterns)), budget // 4)
    signatures = _signatures(space, edges, -((sweep - budget) // per_signature), seed)
    if not signatures:
        return []
    steps = [(signatures[0], _uniform(space, k, k)) for k in range(1, sweep + 1)]
    remaining = budget - sweep
    contents = _contents(space, (remaining - len(signatures)) // 2, seed)
    for i, signature in enumerate(signatures):
        share = remaining // len(signatures) + (i < remaining % len(signatures))
        # Special values can hide a bug of the shape, so the first draw has none.
        ordinary = [k for k, layout in enumerate(space.layouts) if layout != "broadcast"] or [0]
        steps.append((signature, _uniform(space, ordinary[i % len(ordinary)], 0)))
        steps += [(signature, next(contents)) for _ in range(share - 1)]
    return [Draw(*step, seed * 2**32 + i) for i, step in enumerate(steps)]


def _edge_signatures(space: Space) -> list[Signature]:
    example = tuple(space.case.sizes[name] for name in space.dims)
    first, *others = edge_sizes(list(space.dims.values()), example)
    ones = 2 + len(example)  # A small budget is better spent on the edges up to here.
    ranks, large = _each_number_of_ranks(space, example), _past_blocks(space, first)
    edges = dict.fromkeys([first, *ranks, *others[:ones], *large, *others[ones:]])
    sizes = list(filter(space.admits, edges))
    if not sizes:
        return []
    counts = len(space.dtypes), len(space.containers), len(space.constants)
    kinds = range(1, max(*counts[:2], min(counts[2], _EDGE_CONSTANTS)))
    widened = [Signature(sizes[0], *(k % count for count in counts)) for k in kinds]
    return [Signature(sizes[0]), *widened, *map(Signature, sizes[1:])]


def _past_blocks(space: Space, example: Sizes) -> Iterator[Sizes]:
    """Yield large sizes for the dims that have no `max`: all at once if that is cheap."""

    def enlarged(size: int, names: Sequence[str]) -> Sizes:
        return tuple(
            max(n, size) if d in names else n for d, n in zip(space.dims, example, strict=True)
        )

    for size in _PAST_BLOCKS:
        if space.elements(together := enlarged(size, space.unbounded)) <= _FEW_ELEMENTS:
            yield together
    # Alone, a dim is also the longest, and the others are too short to hide a fault in a sum.
    yield from (enlarged(_PAST_BLOCKS[0], [name]) for name in space.unbounded)


def _each_number_of_ranks(space: Space, example: Sizes) -> Iterator[Sizes]:
    """Yield each number of ranks along each axis, with sizes that few numbers divide."""
    for axis in space.case.ranks:
        for count in reversed(space.dims[axis][:8]):
            yield tuple(
                count
                if d == axis
                else n
                if d in space.case.ranks
                else min(max(7, span[0]), span[-1])
                for (d, span), n in zip(space.dims.items(), example, strict=True)
            )


def _signatures(space: Space, edges: list[Signature], count: int, seed: int) -> list[Signature]:
    if len(edges) >= count:
        return edges[:count]
    kinds = (range(len(kind)) for kind in (space.dtypes, space.containers, space.constants))
    spans = (*space.dims.values(), *kinds)
    points = _points(spans, 2 * count - len(edges), seed)  # Some will be edges again.
    drawn = (Signature(point[:-3], *point[-3:]) for point in points)
    admitted = (new for new in drawn if new not in edges and space.admits(new.sizes))
    # Those that give some dim a new size go first.
    seen = {pair for signature in edges for pair in enumerate(signature.sizes)}
    novel: list[Signature] = []
    others: list[Signature] = []
    for signature in admitted:
        (others if seen.issuperset(enumerate(signature.sizes)) else novel).append(signature)
        seen.update(enumerate(signature.sizes))
    return [*edges, *novel, *others][:count]


@functools.lru_cache(maxsize=256)  # One point from Hypothesis costs as much as a small draw.
def _points(spans: tuple[range, ...], count: int, seed: int) -> list[engine.Point]:
    """Return at most `count` distinct points of the grid."""
    if math.prod(map(len, spans)) <= count:
        every = list(itertools.product(*spans))
        return Random(seed).sample(every, len(every))
    drawn = engine.examples(st.tuples(*map(_size, spans)), min(count, _MOST_POINTS), seed)
    return list(dict.fromkeys(reversed(drawn)))  # The later ones are the more varied.


def _size(span: range) -> st.SearchStrategy[int]:
    anywhere = st.integers(span[0], span[-1])
    if len(span) <= 16:
        return anywhere
    edges = {span[0], span[-1], *(n for by in (-1, 0, 1) for n in _around_powers(span, by))}
    return anywhere | st.sampled_from(sorted(edges))


def _contents(space: Space, count: int, seed: int) -> Iterator[Contents]:
    """Yield layouts and kinds of values: by turns the same for all arrays, and mixed."""
    arrays, layouts, patterns = len(space.arrays), len(space.layouts), len(space.patterns)
    special = range(1, patterns) or range(1)
    alike = (
        _uniform(space, k + k // len(special), special[k % len(special)]) for k in itertools.count()
    )
    spans = (range(layouts),) * arrays + (range(patterns),) * arrays
    for point in _points(spans, count, seed) if arrays > 1 else ():
        yield next(alike)
        yield Contents(point[:arrays], point[arrays:])
    yield from alike


def _uniform(space: Space, layout: int, pattern: int) -> Contents:
    arrays = len(space.arrays)
    return Contents(
        (layout % len(space.layouts),) * arrays, (pattern % len(space.patterns),) * arrays
    )


def edge_sizes(spans: Sequence[range], example: Sizes) -> Iterator[Sizes]:
    """Yield the sizes at which shape bugs tend to show, likeliest first. There may be repeats."""

    def clamped(sizes: Sequence[int]) -> Sizes:
        return tuple(min(max(n, span[0]), span[-1]) for n, span in zip(sizes, spans, strict=True))

    def changed(base: Sizes, size: int, *which: int) -> Sizes:
        return clamped([size if i in which else n for i, n in enumerate(base)])

    count = len(spans)
    # No size is 1 and no two are equal, so that each draw tests one edge case.
    rising, falling = clamped(range(3, 3 + count)), clamped(range(1 + count, 1, -1))
    yield clamped(example)
    yield tuple(span[-1] for span in spans)
    yield clamped([1] * count)
    yield from (changed(rising, 1, i) for i in range(count))
    yield from (changed(rising, 0, i) for i in range(count) if 0 in spans[i])
    yield clamped([0] * count)
    yield clamped([max([3, *(span[0] for span in spans)])] * count)
    yield tuple(span[-1] if span[-1] % 2 else max(span[-1] - 1, span[0]) for span in spans)
    yield from (rising, falling)
    yield clamped([2] * count)
    for i, j in itertools.combinations(range(count), 2):
        yield changed(rising, max(2, spans[i][0], spans[j][0]), i, j)
    yield from (changed(falling, spans[i][-1], i) for i in range(count))
    # A kernel with blocks of 2**k has a partial block at one more or less. Largest first.
    for offset in (1, -1, 0):
        near = [_around_powers(span, offset) or [n] for span, n in zip(spans, rising, strict=True)]
        for rank in range(max(map(len, near), default=0)):
            yield tuple(sizes[rank % len(sizes)] for sizes in near)


def _around_powers(span: range, offset: int) -> list[int]:
    powers = range(span[-1].bit_length(), 1, -1)
    return [size for k in powers if (size := 2**k + offset) in span]
