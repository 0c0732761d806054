"""A function's derivatives as functions of arrays, so that they can be run like any other."""

from collections.abc import Mapping, Sequence

from gradharness.backends.protocol import Arrays, Cotangents
from gradharness.core.leaves import Leaf
from gradharness.run.observe import with_fixed_leaves
from gradharness.run.problem import Function


def gradients_of(
    f: Function, leaves: Sequence[Leaf], cotangents: Mapping[str, Leaf], arrays: Arrays
) -> tuple[Arrays, Arrays]:
    """Return the outputs and the gradients. `arrays` holds the inputs, then the cotangents."""
    partial, primals = with_fixed_leaves(f, leaves, arrays[: len(leaves)])
    given = dict(zip(cotangents, arrays[len(leaves) :], strict=True))
    outputs, pullback = f.backend.vjp(partial, primals)
    return outputs, _or_zeros(f, pullback([given.get(path) for path in f.output_paths]), primals)


def tangents_of(f: Function, leaves: Sequence[Leaf], arrays: Arrays) -> Arrays:
    """Return the outputs' tangents. `arrays` holds the inputs, then their tangents."""
    partial, primals = with_fixed_leaves(f, leaves, arrays[: len(leaves)])
    outputs, tangents = f.backend.jvp(partial, primals, arrays[len(leaves) :])
    return _or_zeros(f, tangents, outputs)


def _or_zeros(f: Function, derivatives: Cotangents, like: Arrays) -> Arrays:
    pairs = zip(derivatives, like, strict=True)
    return [f.backend.xp.zeros_like(array) if found is None else found for found, array in pairs]
