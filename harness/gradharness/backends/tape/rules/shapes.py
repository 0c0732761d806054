"""Reshaping, joining and splitting, and the methods of a traced array."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradharness.backends.tape.events import unstack
from gradharness.backends.tape.libraries import LIBRARY_OF, Function, attribute, words
from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import (
    composite,
    differentiable,
    primitive,
    zero_derivative,
)


def slice_axis(axis: int, x: Any, start: int | None = None, stop: int | None = None) -> Any:
    return x[(*[slice(None)] * (axis % x.ndim), slice(start, stop))]


def rows(x: Any) -> list[Any]:
    """Return `list(x)` by slicing, which is no scalar indexing even for a vector."""
    return [xp.squeeze(x[i : i + 1], 0) for i in range(len(x))]


def _restore_shape(g: Any, y: Any, x: Any, *_: Any, axis: Any = None) -> Any:
    return xp.reshape(g, x.shape)


def _transpose_rule(g: Any, y: Any, x: Any, axes: Any = None) -> Any:
    order = None if axes is None else np.argsort(normalize_axis_tuple(axes, x.ndim)).tolist()
    return xp.transpose(g, order)


def _reshape_rule(g: Any, y: Any, x: Any, shape: Any, order: str = "C", copy: Any = None) -> Any:
    return xp.reshape(g, x.shape, order=order)


differentiable("reshape", _reshape_rule, view=True)
differentiable("ravel", lambda g, y, x, order="C": _reshape_rule(g, y, x, -1, order), view=True)
differentiable("squeeze expand_dims", _restore_shape, view=True)
differentiable("transpose permute_dims", _transpose_rule, view=True)
differentiable("swapaxes", lambda g, y, x, axis1, axis2: xp.swapaxes(g, axis1, axis2), view=True)
differentiable(
    "moveaxis", lambda g, y, x, source, destination: xp.moveaxis(g, destination, source), view=True
)
differentiable("matrix_transpose linalg.matrix_transpose", lambda g, y, x: g.mT, view=True)
differentiable("broadcast_to", lambda g, y, x, shape: g, view=True)
differentiable("flip", lambda g, y, x, axis=None: xp.flip(g, axis), view=True)
differentiable("fliplr", lambda g, y, x: xp.fliplr(g), view=True)
differentiable("flipud", lambda g, y, x: xp.flipud(g), view=True)
differentiable("rot90", lambda g, y, x, k=1, axes=(0, 1): xp.rot90(g, -k, axes), view=True)
differentiable(
    "roll", lambda g, y, x, shift, axis=None: xp.roll(g, np.negative(shift).tolist(), axis)
)
differentiable("tril", lambda g, y, x, k=0: xp.tril(g, k))
differentiable("triu", lambda g, y, x, k=0: xp.triu(g, k))
zero_derivative("shape ndim size result_type can_cast finfo iinfo iscomplexobj isrealobj isscalar")
zero_derivative("may_share_memory shares_memory array_repr array_str array2string")


def _join(*arrays: Any, axis: int, bounds: Sequence[int]) -> Any:
    return xp.concatenate(arrays, axis=axis)


_joined = primitive(
    _join,
    lambda i, g, y, *_, axis, bounds: slice_axis(axis, g, bounds[i], bounds[i + 1]),
    variadic=True,
)


def _arrays(items: Any) -> list[Any]:
    if not isinstance(items, list | tuple):
        return rows(items)
    return [item if LIBRARY_OF[type(item)] else xp.asarray(item) for item in items]


@composite("concatenate concat")
def _concatenate(arrays: Any, axis: int | None = 0, dtype: Any = None) -> Any:
    arrays = _arrays(arrays)
    if axis is None:
        arrays, axis = [xp.ravel(x) for x in arrays], 0
    sizes = [x.shape[normalize_axis_index(axis, x.ndim)] for x in arrays]
    joined = _joined(*arrays, axis=axis, bounds=[0, *itertools.accumulate(sizes)])
    return joined if dtype is None else xp.astype(joined, dtype)


@composite("stack")
def _stack(arrays: Any, axis: int = 0, dtype: Any = None) -> Any:
    return _concatenate([xp.expand_dims(x, axis) for x in _arrays(arrays)], axis, dtype)


@composite("hstack")
def _hstack(arrays: Any) -> Any:
    arrays = [xp.atleast_1d(x) for x in _arrays(arrays)]
    return _concatenate(arrays, 0 if arrays[0].ndim == 1 else 1)


composite("vstack")(lambda arrays: _concatenate([xp.atleast_2d(x) for x in _arrays(arrays)], 0))
composite("dstack")(lambda arrays: _concatenate([xp.atleast_3d(x) for x in _arrays(arrays)], 2))
composite("column_stack")(
    lambda arrays: _concatenate([x[:, None] if x.ndim == 1 else x for x in _arrays(arrays)], 1)
)
composite("append")(lambda x, values, axis=None: _concatenate([x, values], axis))


def _at_least(name: str) -> Function:
    def reshaped(*arrays: Any) -> Any:
        shapes = [attribute(np, name)(np.broadcast_to(0, x.shape)).shape for x in arrays]
        results = tuple(map(xp.reshape, arrays, shapes))
        return results if len(results) > 1 else results[0]

    return reshaped


for _name in ("atleast_1d", "atleast_2d", "atleast_3d"):
    composite(_name)(_at_least(_name))


composite("unstack")(unstack)


def _splitter(split: Function) -> Function:
    def pieces(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
        parts = split(np.arange(x.shape[axis]), indices_or_sections)
        return [slice_axis(axis, x, *((p[0], p[-1] + 1) if p.size else (0, 0))) for p in parts]

    return pieces


composite("split")(_splitter(np.split))
composite("array_split")(_splitter(np.array_split))
composite("hsplit")(lambda x, sections: xp.split(x, sections, min(1, x.ndim - 1)))
composite("vsplit")(lambda x, sections: xp.split(x, sections, 0))


@composite("broadcast_arrays")
def _broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(xp.broadcast_to(x, shape) for x in arrays)


@composite("meshgrid")
def _meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Any, ...]:
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shapes = [[-1 if i == axis else 1 for i in range(len(axes))] for axis in axes]
    return tuple(map(xp.copy, _broadcast_arrays(*map(xp.reshape, arrays, shapes))))


def _tile_rule(g: Any, y: Any, x: Any, reps: Any) -> Any:
    reps = np.atleast_1d(reps).tolist()
    reps, shape = ((1,) * (y.ndim - len(sizes)) + tuple(sizes) for sizes in (reps, x.shape))
    blocks = xp.reshape(g, tuple(itertools.chain(*zip(reps, shape, strict=True))))
    return xp.reshape(xp.sum(blocks, axis=tuple(range(0, blocks.ndim, 2))), x.shape)


differentiable("tile", _tile_rule)


@composite("diff")
def _diff(x: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    def as_array(edge: Any) -> Any:
        if getattr(edge, "ndim", 0):
            return edge
        shape = [1 if i == axis % x.ndim else size for i, size in enumerate(x.shape)]
        return xp.broadcast_to(xp.asarray(edge, device=x.device), shape)

    if n:
        x = _concatenate(
            [as_array(part) for part in (prepend, x, append) if part is not None], axis
        )
    for _ in range(n):
        x = slice_axis(axis, x, 1) - slice_axis(axis, x, 0, -1)
    return x


def resized(x: Any, size: int, axis: int) -> Any:
    """Truncate an axis to `size`, or pad it at the end with zeros."""
    shape = list(x.shape)
    shape[axis] = size - shape[axis]
    if shape[axis] <= 0:
        return slice_axis(axis, x, 0, size)
    return xp.concatenate([x, xp.zeros(shape, dtype=x.dtype, device=x.device)], axis=axis)


for _name in words(
    """all any argmax argmin argsort conj conjugate cumprod cumsum diagonal max mean min nonzero
    prod ptp ravel round searchsorted squeeze std sum swapaxes var"""
):
    composite(f".{_name}")(getattr(xp, _name))


def _packed(sizes: tuple[Any, ...]) -> Any:
    """Accept `x.reshape(2, 3)` as well as `x.reshape((2, 3))`."""
    return sizes[0] if len(sizes) == 1 else sizes


composite(".reshape")(lambda x, *shape, **options: xp.reshape(x, _packed(shape), **options))
composite(".transpose")(lambda x, *axes: xp.transpose(x, _packed(axes) if axes else None))
composite(".flatten")(lambda x, order="C": xp.copy(xp.ravel(x, order)))
composite(".copy")(lambda x, order="C": xp.copy(x, order=order))
composite(".sort")(lambda x, axis=-1: xp.copyto(x, xp.sort(x, axis)))
