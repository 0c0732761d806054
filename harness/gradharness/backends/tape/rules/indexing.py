"""Picking and replacing parts of an array."""

from typing import Any

import numpy as np

from gradharness.backends.tape.libraries import OWNER, Function, attribute
from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite, differentiable, flat, primitive
from gradharness.backends.tape.tracer import has_edge, no_rule, plain
from gradharness.hooking.recorder import quiet


def positions(x: Any) -> Any:
    """Where each element is in the flattened array."""
    return xp.reshape(xp.arange(x.size, device=x.device), x.shape)


def _is_array(part: Any) -> bool:
    return OWNER[type(part)] is not None and not isinstance(part, np.generic)


def resident_key(x: Any, key: Any) -> tuple[Any, ...]:
    """The key as integers on `x`'s device, so that the backward pass need not read or copy it."""
    parts = [
        xp.asarray(part, dtype=None if len(part) else int)
        if isinstance(part, list | tuple | range)
        else part
        for part in plain(key if isinstance(key, tuple) else (key,))
    ]
    spans = [
        part.ndim
        if _is_array(part) and part.dtype == bool
        else part is not None and part is not ...
        for part in parts
    ]
    resident, axis = [], 0
    for part, span in zip(parts, spans, strict=True):
        if isinstance(part, slice):
            ends = (part.start, part.stop, part.step)
            resident.append(slice(*(int(end) if _is_array(end) else end for end in ends)))
        elif not _is_array(part) or (x.device == "cpu" and part.device != "cpu"):
            resident.append(part)
        elif part.dtype == bool and part.ndim:
            if part.shape != x.shape[axis : axis + span]:
                raise IndexError(
                    f"a mask of shape {part.shape} does not fit axis {axis} of {x.shape}"
                )
            resident += xp.nonzero(xp.asarray(part, device=x.device))
        else:
            resident.append(xp.asarray(part, device=x.device))
        axis += x.ndim - sum(spans) if part is ... else span
    return tuple(resident)


def _get(x: Any, key: tuple[Any, ...]) -> Any:
    return x[key]


def _scatter(g: Any, key: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    """Zeros with `g` added in at `key`, once for each time that an index is repeated."""
    total = xp.zeros(shape, dtype=g.dtype, device=g.device)
    with quiet():  # A key of one element was reported where the user wrote it.
        if not any(map(_is_array, key)):
            total[key] = g
        elif g.dtype.kind == "c":  # CUDA has no atomic addition of complex numbers.
            total.real, total.imag = _scatter(g.real, key, shape), _scatter(g.imag, key, shape)
        elif g.size:
            xp.add.at(total, key, g)
    return total


def _put(x: Any, value: Any, key: tuple[Any, ...]) -> Any:
    updated = x.copy(order="K")
    updated[key] = value
    return updated


@quiet()
def _gather(g: Any, key: tuple[Any, ...]) -> Any:
    return get(g, key)


@quiet()
def _kept(g: Any, y: Any, x: Any, value: Any, key: tuple[Any, ...]) -> Any:
    return put(g, 0, key)


@quiet()
def _written(g: Any, y: Any, x: Any, value: Any, key: tuple[Any, ...]) -> Any:
    g = get(g, key)
    if not any(map(_is_array, key)):
        return g
    # Of several writes to one place, only the one that stays has any effect.
    writers, stayed = positions(g), xp.zeros(x.shape, dtype=int, device=x.device)
    stayed[key] = writers
    return xp.where(stayed[key] == writers, g, 0)


get = primitive(_get, lambda g, y, x, key: scatter(g, key, x.shape), view=True)
scatter: Function = primitive(_scatter, lambda g, y, x, key, shape: _gather(g, key))
put = primitive(_put, _kept, _written)

composite("indexing")(lambda x, key: get(x, resident_key(x, key)))


def axis_key(x: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    if indices.ndim != x.ndim:
        raise ValueError("the indices and the array must have the same number of dimensions")
    return tuple(
        indices
        if i == axis % x.ndim
        else xp.reshape(xp.arange(n, device=x.device), (n,) + (1,) * (x.ndim - 1 - i))
        for i, n in enumerate(x.shape)
    )


def flat_if_none(x: Any, axis: int | None) -> tuple[Any, int]:
    if axis is None:
        return xp.ravel(x), 0
    return x, np.lib.array_utils.normalize_axis_index(axis, x.ndim)


@composite("take_along_axis")
def _take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Any:
    x, axis = flat_if_none(x, axis)
    return x[axis_key(x, indices, axis)]


@composite("take .take")
def _take(x: Any, indices: Any, axis: int | None = None) -> Any:
    x, axis = flat_if_none(x, axis)
    return x[(*[slice(None)] * axis, indices)].copy()


def _selection(name: str) -> None:
    """A function that only picks elements is undone by scattering to where it picks them."""

    def rule(g: Any, y: Any, x: Any, *args: Any, **options: Any) -> Any:
        picked = function(positions(x), *args, **options)
        return xp.reshape(scatter(g, (picked,), (x.size,)), x.shape)

    function = attribute(xp, name)
    differentiable(name, rule, view=name.endswith("diagonal"))


for _name in ("diagonal", "linalg.diagonal", "resize"):
    _selection(_name)


@composite("repeat .repeat")
def _repeat(x: Any, repeats: Any, axis: int | None = None) -> Any:
    x, axis = flat_if_none(x, axis)
    return _take(x, xp.repeat(xp.arange(x.shape[axis], device=x.device), repeats), axis)


@composite("diag")
def _diag(x: Any, k: int = 0) -> Any:
    if x.ndim != 1:
        return xp.diagonal(x, k)
    i, n = xp.arange(x.size, device=x.device), x.size + abs(k)
    return scatter(x, (i + max(-k, 0), i + max(k, 0)), (n, n))


@composite("pad")
def _pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return xp.ravel(x)[xp.pad(positions(x), pad_width, mode)]
    if mode != "constant" or has_edge(constant_values):
        raise no_rule(f"pad(..., {mode=}) with these arguments")
    padded = xp.pad(plain(x), pad_width, constant_values=plain(constant_values))
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    return put(padded, x, tuple(slice(w, w + n) for (w, _), n in zip(widths, x.shape, strict=True)))


@composite("sort")
def _sort(x: Any, axis: int | None = -1, **options: Any) -> Any:
    x, axis = flat_if_none(x, axis)
    return _take_along_axis(x, xp.argsort(x, axis, **options), axis)


@composite("unique_all")
def _unique_all(x: Any) -> Any:
    found = xp.unique_all(plain(x))
    return found._replace(values=xp.ravel(x)[found.indices])


composite("unique_values unique")(lambda x: _unique_all(x).values)
composite("unique_counts")(lambda x: xp.unique_counts(plain(x))._replace(values=xp.unique(x)))
composite("unique_inverse")(lambda x: xp.unique_inverse(plain(x))._replace(values=xp.unique(x)))

flat("argsort argpartition searchsorted digitize nonzero flatnonzero argwhere isin")
