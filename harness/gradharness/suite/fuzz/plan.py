"""The draws of one fuzz item: the edges, and then what Hypothesis comes up with."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from random import Random

from hypothesis import strategies as st

from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.space import Draw, Filling, Form, Space

# The default budget covers every edge and a few forms more, within these bounds.
_FEWEST_DRAWS, _MOST_DRAWS, _BEYOND_EDGES = 64, 160, 8
_MOST_POINTS = 2000  # They are drawn before anything runs. A larger budget has more draws of each.
Sizes = tuple[int, ...]


def plan(space: Space, seed: int, budget: int | None, *, compiles: bool) -> list[Draw]:
    """Where each new form costs a compilation, there are fewer forms and more draws of each."""
    per_form = 4 if compiles else 2
    edges = _edge_forms(space)
    if budget is None:
        budget = min(max(per_form * (len(edges) + _BEYOND_EDGES), _FEWEST_DRAWS), _MOST_DRAWS)
    # The example's own form is known to be meaningful, so it meets every layout and pattern.
    tour = min(max(len(space.layouts), len(space.patterns)), budget // 4)
    forms = _forms(space, edges, -((tour - budget) // per_form), seed)
    if not forms:
        return []
    steps = [(forms[0], _uniform(space, k, k)) for k in range(1, tour + 1)]
    remaining = budget - tour
    fillings = _fillings(space, (remaining - len(forms)) // 2, seed)
    for i, form in enumerate(forms):
        share = remaining // len(forms) + (i < remaining % len(forms))
        # Special values can hide a bug of the shape, so each form is first drawn without them.
        ordinary = [k for k, layout in enumerate(space.layouts) if layout != "broadcast"] or [0]
        steps.append((form, _uniform(space, ordinary[i % len(ordinary)], 0)))
        steps += [(form, next(fillings)) for _ in range(share - 1)]
    return [Draw(form, filling, seed * 2**32 + i) for i, (form, filling) in enumerate(steps)]


def _edge_forms(space: Space) -> list[Form]:
    example = tuple(space.case.sizes[name] for name in space.dims)
    edges = dict.fromkeys(edge_sizes(list(space.dims.values()), example))
    sizes = list(filter(space.admits, edges))
    if not sizes:
        return []
    kinds = range(1, max(len(space.dtypes), len(space.containers)))
    widened = [Form(sizes[0], k % len(space.dtypes), k % len(space.containers)) for k in kinds]
    return [Form(sizes[0]), *widened, *map(Form, sizes[1:])]


def _forms(space: Space, edges: list[Form], count: int, seed: int) -> list[Form]:
    if len(edges) >= count:
        return edges[:count]
    spans = (*space.dims.values(), range(len(space.dtypes)), range(len(space.containers)))
    points = _points(spans, 2 * count - len(edges), seed)  # Some will be edges again.
    drawn = (Form(point[:-2], *point[-2:]) for point in points)
    admitted = (form for form in drawn if form not in edges and space.admits(form.sizes))
    # A form that gives some dim a size for the first time goes before one that does not.
    seen = {pair for form in edges for pair in enumerate(form.sizes)}
    novel: list[Form] = []
    others: list[Form] = []
    for form in admitted:
        (others if seen.issuperset(enumerate(form.sizes)) else novel).append(form)
        seen.update(enumerate(form.sizes))
    return [*edges, *novel, *others][:count]


@functools.lru_cache(maxsize=256)  # Hypothesis costs as much for a point as a small draw does.
def _points(spans: tuple[range, ...], count: int, seed: int) -> list[engine.Point]:
    """Distinct points, at most `count`."""
    if math.prod(map(len, spans)) <= count:
        every = list(itertools.product(*spans))
        return Random(seed).sample(every, len(every))
    drawn = engine.examples(st.tuples(*map(_size, spans)), min(count, _MOST_POINTS), seed)
    return list(dict.fromkeys(reversed(drawn)))  # The later ones are the more varied.


def _size(span: range) -> st.SearchStrategy[int]:
    anywhere = st.integers(span[0], span[-1])
    if len(span) <= 16:
        return anywhere
    edges = {span[0], span[-1], *(n for by in (-1, 0, 1) for n in around_powers(span, by))}
    return anywhere | st.sampled_from(sorted(edges))


def _fillings(space: Space, count: int, seed: int) -> Iterator[Filling]:
    """By turns, all arrays alike in each layout and pattern, and each array its own way."""
    arrays, layouts, patterns = len(space.arrays), len(space.layouts), len(space.patterns)
    special = range(1, patterns) or range(1)
    alike = (
        _uniform(space, k + k // len(special), special[k % len(special)]) for k in itertools.count()
    )
    spans = (range(layouts),) * arrays + (range(patterns),) * arrays
    for point in _points(spans, count, seed) if arrays > 1 else ():
        yield next(alike)
        yield Filling(point[:arrays], point[arrays:])
    yield from alike


def _uniform(space: Space, layout: int, pattern: int) -> Filling:
    arrays = len(space.arrays)
    return Filling(
        (layout % len(space.layouts),) * arrays, (pattern % len(space.patterns),) * arrays
    )


def edge_sizes(spans: Sequence[range], example: Sizes) -> Iterator[Sizes]:
    """May repeat itself."""

    def clamped(sizes: Sequence[int]) -> Sizes:
        return tuple(min(max(n, span[0]), span[-1]) for n, span in zip(sizes, spans, strict=True))

    def changed(base: Sizes, size: int, *which: int) -> Sizes:
        return clamped([size if i in which else n for i, n in enumerate(base)])

    count = len(spans)
    # No size is 1 and no two are equal, so that one edge at a time is in play.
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
    for i, j in combinations(range(count), 2):
        yield changed(rising, max(2, spans[i][0], spans[j][0]), i, j)
    yield from (changed(falling, spans[i][-1], i) for i in range(count))
    # A block of 2**k has a tail at one more, and is not full at one less. The largest come first.
    for offset in (1, -1, 0):
        near = [around_powers(span, offset) or [n] for span, n in zip(spans, rising, strict=True)]
        for rank in range(max(map(len, near), default=0)):
            yield tuple(sizes[rank % len(sizes)] for sizes in near)


def around_powers(span: range, offset: int) -> list[int]:
    powers = range(span[-1].bit_length(), 1, -1)
    return [size for k in powers if (size := 2**k + offset) in span]
