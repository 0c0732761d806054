"""The sizes at which shape bugs live, likeliest first."""

from collections.abc import Iterator, Sequence
from itertools import combinations

Sizes = tuple[int, ...]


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
