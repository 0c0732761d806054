"""Dividing a whole tensor among the ranks, and joining what they return."""

from collections.abc import Sequence

import numpy as np
import torch

from gradharness.backends.distributed import RanksDisagree, combined, joined
from gradharness.backends.torch.distributed.threads import each_rank
from gradharness.core.ranks import Placement, Placements
from gradharness.core.trees import Array


def divided(
    whole: Array, sizes: Sequence[int], placements: Placements, like: Sequence[Array] = ()
) -> list[Array]:
    """Return each rank's part, as a view where it can be one.

    Shards are as long as those of `like`, or else as DTensor makes them: the last may be short.
    """
    if not sizes:
        return [whole]
    count, placement, inner = sizes[0], placements[0], (sizes[1:], placements[1:])
    step = len(like) // count
    groups = [like[i * step : (i + 1) * step] for i in range(count)]
    if placement.kind == "replicate":
        pieces = [whole] * count
    elif placement.kind == "partial":
        pieces = _terms(whole * count if placement.mean else whole, count)
    elif like:
        pieces = whole.split([_length(g, *inner, placement.axis) for g in groups], placement.axis)
    else:
        total = whole.shape[placement.axis]
        ends = np.minimum(np.arange(count + 1) * -(-total // count), total)
        pieces = whole.split(np.diff(ends).tolist(), placement.axis)
    pairs = zip(pieces, groups, strict=True)
    return [part for piece, group in pairs for part in divided(piece, *inner, group)]


def _length(parts: Sequence[Array], sizes: Sequence[int], placements: Placements, axis: int) -> int:
    def join(at: int, lengths: Sequence[int]) -> int:
        along = placements[at].kind == "shard" and not (placements[at].axis - axis) % parts[0].ndim
        return sum(lengths) if along else lengths[0]

    return joined([int(part.shape[axis]) for part in parts], sizes, join)


def _terms(whole: Array, count: int) -> list[Array]:
    """Return terms that differ between ranks, are linear in `whole`, and add up to it."""
    if not (whole.is_floating_point() or whole.is_complex()):
        return [whole, *[torch.zeros_like(whole)] * (count - 1)]
    shares = np.random.default_rng(count).uniform(0.25, 1.5, (count - 1, *whole.shape)) / count
    terms = [whole * torch.tensor(s).to(whole.device, whole.dtype) for s in shares]
    return [whole - sum(terms), *terms]


def own_copy(part: Array, whole: Array) -> Array:
    """Copy a part into memory of its own. It is contiguous if the whole is, and else as strided."""
    if whole.is_contiguous() or not part.numel():
        return part.clone(memory_format=torch.contiguous_format)
    extent = 1 + sum((n - 1) * s for n, s in zip(part.shape, part.stride(), strict=True))
    memory = part.as_strided((extent,), (1,)).clone()
    return memory.as_strided(part.shape, part.stride()).data


def whole_of(
    name: str, parts: Sequence[Array], sizes: Sequence[int], placements: Placements
) -> Array:
    """Return a new tensor, on the first rank's device, that these are the parts of."""

    def join(at: int, group: Sequence[Array]) -> Array:
        if len({_signature(part, placements[at]) for part in group}) > 1:
            held = {rank: f"has {_signature(part)}" for rank, part in enumerate(parts)}
            stated = ", ".join(map(str, placements))
            raise RanksDisagree(f"the parts of {name} do not fit {stated}\n{each_rank(held)}")
        return combined(torch, placements[at], [part.to(group[0].device) for part in group])

    return joined(parts, sizes, join).clone()


def _signature(part: Array, placement: Placement | None = None) -> str:
    shape = list(part.shape)
    if placement and placement.kind == "shard" and -len(shape) <= placement.axis < len(shape):
        shape[placement.axis] = -1
    host = " on the host" if part.is_cpu else ""
    return f"{str(part.dtype).removeprefix('torch.')}{shape}{host}"
