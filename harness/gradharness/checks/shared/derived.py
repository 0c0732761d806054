"""Derivatives of the subject as functions in their own right, to be checked like any other."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gradharness.backends.protocol import Arrays, Cotangents
from gradharness.core.leaves import Leaf
from gradharness.hooking.recorder import quiet
from gradharness.run.observe import RunFailed, blaming, evaluating, with_fixed_leaves
from gradharness.run.problem import Function


def gradients_of(
    f: Function, leaves: Sequence[Leaf], seeds: Mapping[str, Leaf], arrays: Arrays
) -> tuple[Arrays, Arrays]:
    """The outputs and the gradients. `arrays` holds the inputs, then the cotangents."""
    partial, primals = with_fixed_leaves(f, leaves, arrays[: len(leaves)])
    given = dict(zip(seeds, arrays[len(leaves) :], strict=True))
    outputs, pullback = f.backend.vjp(partial, primals)
    return outputs, _or_zeros(f, pullback([given.get(path) for path in f.output_paths]), primals)


def tangents_of(f: Function, leaves: Sequence[Leaf], arrays: Arrays) -> tuple[Arrays, Arrays]:
    """The outputs and their tangents. `arrays` holds the inputs, then their tangents."""
    partial, primals = with_fixed_leaves(f, leaves, arrays[: len(leaves)])
    outputs, pushed = f.backend.jvp(partial, primals, arrays[len(leaves) :])
    return outputs, _or_zeros(f, pushed, outputs)


@contextmanager
def unless_unsupported(function: Function, leaves: Sequence[Leaf], seed: int) -> Iterator[None]:
    """A staged program fails on a missing rule only as it is compiled; an eager run says why."""
    try:
        yield
    except RunFailed:
        with quiet(), evaluating(function.backend, leaves, seed) as arrays, blaming("forward"):
            function(arrays)
        raise


def renamed(leaves: Sequence[Leaf], role: str, **changes: Any) -> list[Leaf]:
    return [replace(leaf, path=f"{role}({leaf.path})", **changes) for leaf in leaves]


def _or_zeros(f: Function, derivatives: Cotangents, like: Arrays) -> Arrays:
    pairs = zip(derivatives, like, strict=True)
    return [f.backend.xp.zeros_like(array) if found is None else found for found, array in pairs]
