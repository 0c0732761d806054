"""Writing in place. The tracer takes on a new value, and the old one is left as it was."""

from typing import Any

import numpy as np

from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite
from gradharness.backends.tape.rules.indexing import (
    axis_key,
    get,
    positions,
    put,
    resident_key,
    scatter,
)
from gradharness.backends.tape.tracer import (
    NotDifferentiable,
    Tracer,
    View,
    has_edge,
    plain,
    untraced_target,
)
from gradharness.hooking.recorder import quiet


def _writable(x: Any) -> Tracer:
    if not isinstance(x, Tracer):
        raise untraced_target()
    return x


@composite("assignment")
def _assign(x: Any, key: Any, value: Any) -> None:
    if isinstance(value, list | tuple) and has_edge(value):
        value = xp.asarray(value)
    if isinstance(x, Tracer) or has_edge(value):
        _writable(x).become(put(x, value, resident_key(x, key)))
    else:
        x[key] = plain(value)


@composite("write_out")
def _write_out(out: Any, result: Any) -> Any:
    """`out=`, and with it `+=` and its kin."""
    (out,) = out if isinstance(out, tuple) else (out,)
    if isinstance(plain(out), np.generic):  # NumPy's scalars are immutable, so `+=` rebinds.
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot write a result of {result.dtype} into an array of {out.dtype}")
    _assign(out, ..., result)
    return out


@composite("write_through")
def _write_through(view: View, new: Any) -> Any:
    """The owner of a view's memory, once the view holds `new`."""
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
    key = resident_key(x, key)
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
