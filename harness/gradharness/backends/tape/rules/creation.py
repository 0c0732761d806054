"""Creating arrays from traced ones: conversions, transfers and fills."""

from typing import Any

from gradharness.backends.tape.libraries import LIBRARY_OF, library_among
from gradharness.backends.tape.namespace import widened, xp
from gradharness.backends.tape.primitives import composite, primitive, zero_derivative
from gradharness.backends.tape.tracer import call_on_values, has_edge, plain


def _convert(x: Any, dtype: Any, device: Any, order: str = "K") -> Any:
    return xp.array(x, dtype=dtype, device=device, order=order)


def _convert_rule(g: Any, y: Any, x: Any, *_: Any) -> Any:
    return xp.asarray(g, device=x.device)


_converted = primitive(_convert, _convert_rule)


@composite("asarray asanyarray from_dlpack")
def _asarray(x: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Any:
    if isinstance(x, list | tuple):
        device = _device_among(x) if device is None else device
        x = xp.stack([xp.asarray(item, device=device) for item in x])
    dtype, device = dtype or x.dtype, x.device if device is None else device
    if not copy and dtype == x.dtype and LIBRARY_OF[type(plain(x))].device == device:
        return x
    if copy is False:
        raise ValueError("unable to avoid a copy while creating an array as requested")
    return _converted(x, dtype, device)


def _device_among(items: Any) -> Any:
    library = library_among(plain(items))
    return library and library.device


composite("array")(
    lambda x, dtype=None, copy=True, device=None: _asarray(x, dtype, device=device, copy=copy)
)
composite("ascontiguousarray")(
    lambda x, dtype=None, device=None: _converted(xp.atleast_1d(x), dtype, device or x.device, "C")
)
composite("asnumpy .get")(primitive(xp.asnumpy, _convert_rule))
composite(".to_device")(lambda x, device, stream=None: _asarray(x, device=device))


@composite("astype .astype")
def _astype(x: Any, dtype: Any, *, copy: bool = True, device: Any = None) -> Any:
    return _asarray(x, widened(dtype), device=device, copy=copy or None)


@composite("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
    return xp.copy(xp.broadcast_to(xp.asarray(fill_value, dtype=dtype, device=device), shape))


@composite("full_like")
def _full_like(x: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
    if not has_edge(fill_value):
        return call_on_values(xp.full_like, x, fill_value, dtype=dtype, device=device)
    device = x.device if device is None else device
    return _full(x.shape, fill_value, dtype or x.dtype, device=device)


@composite("linspace")
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Any:
    span = stop - start
    steps = xp.linspace(0, 1, num, endpoint=endpoint, dtype=span.dtype, device=span.device)
    values = start + xp.reshape(steps, (num,) + (1,) * span.ndim) * span
    return xp.asarray(values, dtype=dtype, device=device)


zero_derivative("zeros_like ones_like empty_like")
