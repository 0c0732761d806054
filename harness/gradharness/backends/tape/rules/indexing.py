"""Indexing, and writing in place. A write gives a tracer a new array, and keeps the old one."""

from typing import Any

import numpy as np

from gradharness.backends.tape.libraries import LIBRARY_OF, Function, attribute
from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import (
    composite,
    differentiable,
    primitive,
    zero_derivative,
)
from gradharness.backends.tape.tracer import (
    NotDifferentiable,
    Tracer,
    View,
    has_edge,
    no_rule,
    plain,
    untraced_target,
)
from gradharness.hooking.recorder import quiet


def positions(x: Any) -> Any:
    """Return each element's flat index, in the shape of `x`."""
    return xp.reshape(xp.arange(x.size, device=x.device), x.shape)


def _is_array(part: Any) -> bool:
    return LIBRARY_OF[type(part)] is not None and not isinstance(part, np.generic)


def device_key(x: Any, key: Any) -> tuple[Any, ...]:
    """Convert masks and lists to indices on `x`'s device, so the backward pass copies nothing."""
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
    converted, axis = [], 0
    for part, span in zip(parts, spans, strict=True):
        if isinstance(part, slice):
            ends = (part.start, part.stop, part.step)
            converted.append(slice(*(int(end) if _is_array(end) else end for end in ends)))
        elif not _is_array(part) or (x.device == "cpu" and part.device != "cpu"):
            converted.append(part)
        elif part.dtype == bool and part.ndim:
            if part.shape != x.shape[axis : axis + span]:
                raise IndexError(
                    f"a mask of shape {part.shape} does not fit axis {axis} of {x.shape}"
                )
            converted += xp.nonzero(xp.asarray(part, device=x.device))
        else:
            converted.append(xp.asarray(part, device=x.device))
        axis += x.ndim - sum(spans) if part is ... else span
    return tuple(converted)


def _get(x: Any, key: tuple[Any, ...]) -> Any:
    return x[key]


def _scatter(g: Any, key: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    """Add `g` into zeros at `key`. Repeated indices accumulate."""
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
def _put_array_rule(g: Any, y: Any, x: Any, value: Any, key: tuple[Any, ...]) -> Any:
    return put(g, 0, key)


@quiet()
def _put_value_rule(g: Any, y: Any, x: Any, value: Any, key: tuple[Any, ...]) -> Any:
    g = get(g, key)
    if not any(map(_is_array, key)):
        return g
    # With repeated indices only one write survives, and only that one has a gradient.
    writers, survivors = positions(g), xp.zeros(x.shape, dtype=int, device=x.device)
    survivors[key] = writers
    return xp.where(survivors[key] == writers, g, 0)


get = primitive(_get, lambda g, y, x, key: scatter(g, key, x.shape), view=True)
scatter: Function = primitive(_scatter, lambda g, y, x, key, shape: _gather(g, key))
put = primitive(_put, _put_array_rule, _put_value_rule)

composite("indexing")(lambda x, key: get(x, device_key(x, key)))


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
    """Register a function that only selects elements. Its rule scatters to their positions."""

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

zero_derivative("argsort argpartition searchsorted digitize nonzero flatnonzero argwhere isin")


def _writable(x: Any) -> Tracer:
    if not isinstance(x, Tracer):
        raise untraced_target()
    return x


@composite("assignment")
def _assign(x: Any, key: Any, value: Any) -> None:
    if isinstance(value, list | tuple) and has_edge(value):
        value = xp.asarray(value)
    if isinstance(x, Tracer) or has_edge(value):
        _writable(x).assign(put(x, value, device_key(x, key)))
    else:
        x[key] = plain(value)


@composite("write_out")
def _write_out(out: Any, result: Any) -> Any:
    """Implement `out=`, and so `+=` and the other in-place operators."""
    (out,) = out if isinstance(out, tuple) else (out,)
    if isinstance(plain(out), np.generic):  # NumPy's scalars are immutable, so `+=` rebinds.
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot write a result of {result.dtype} into an array of {out.dtype}")
    _assign(out, ..., result)
    return out


@composite("write_through")
def _write_through(view: View, new: Any) -> Any:
    """Return the new contents of a view's owner after `new` is written to the view."""
    owner = view.owner
    if owner.dtype != new.dtype:
        raise NotDifferentiable(
            "the tape cannot follow a write to the .real or .imag of an array: build a new array"
        )
    with quiet():
        places = xp.asarray(view.of(positions(owner)), device=owner.device)
        return xp.reshape(put(xp.ravel(owner), new, (places,)), owner.shape)


@composite("add.at")
def _add_at(x: Any, key: Any, values: Any) -> None:
    key = device_key(x, key)
    values = xp.asarray(values, dtype=x.dtype, device=x.device)
    spread = xp.broadcast_to(values, get(plain(x), key).shape)
    _assign(x, ..., x + scatter(spread, key, x.shape))


composite("copyto")(lambda x, values: _assign(x, ..., values))
composite(".fill")(lambda x, value: _assign(x, ..., value))


@composite("fill_diagonal")
def _fill_diagonal(x: Any, values: Any) -> None:
    _assign(x, (xp.arange(min(x.shape), device=x.device),) * x.ndim, values)


@composite("put_along_axis")
def _put_along_axis(x: Any, indices: Any, values: Any, axis: int) -> None:
    _assign(x, axis_key(x, indices, axis), values)
