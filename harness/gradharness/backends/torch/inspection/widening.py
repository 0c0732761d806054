"""Running f in float64 throughout, whatever dtypes it casts to or allocates."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from gradharness.backends.torch import _private
from gradharness.hooking.widening import NARROW, replace_dtype

_NARROW = {getattr(torch, name): name for name in NARROW}
_CASTS = {
    torch.Tensor.float: torch.float32,
    torch.Tensor.half: torch.float16,
    torch.Tensor.bfloat16: torch.bfloat16,
    torch.Tensor.cfloat: torch.complex64,
}
# For these a dtype says how to read bits, or which numbers to draw.
_KEEP_DTYPE = {torch.Tensor.view, torch.rand_like, torch.randn_like}
_KEEP_FIRST = ("__get__", "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__")


def _grouped_mm(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """Multiply group by group, as mixtures of experts do with a kernel that has no float64."""
    replace_dtype("float32")
    if offs is None:
        return a @ b
    spans = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if b.ndim == 3:
        rest = a.new_zeros(len(a) - spans[-1].stop, b.shape[-1])
        return torch.cat([*(a[span] @ b[group] for group, span in enumerate(spans)), rest])
    if a.ndim == 3:
        return torch.cat([a[group] @ b[:, span] for group, span in enumerate(spans)], dim=1)
    return torch.stack([a[:, span] @ b[span] for span in spans])


def _attention(*args: Any, **kwargs: Any) -> Any:
    """Attend in float64 even where f has allowed only the fused kernels, which have none."""
    if torch.backends.cuda.math_sdp_enabled():
        return scaled_dot_product_attention(*args, **kwargs)
    replace_dtype("float32")
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*args, **kwargs)


_WITH_FLOAT64: dict[Any, Callable[..., Any]] = {
    _private.grouped_mm: _grouped_mm,
    scaled_dot_product_attention: _attention,
}


class Widening(TorchFunctionMode):  # type: ignore[misc]
    """Keeps every tensor in 64 bits. A constant is made as f makes it, and is then converted."""

    @_private.untraced
    def __torch_function__(
        self, f: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        f = _WITH_FLOAT64.get(f, f)
        if _private.is_any_autocast_enabled():  # It leaves float64 alone, but narrows the real run.
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                _argument(torch.get_autocast_dtype(device))
        if not kwargs and f not in _CASTS and _NARROW.keys().isdisjoint(map(_dtype_in, args)):
            result = f(*args)  # Most calls meet nothing narrow.
            return result if f is torch.Tensor.view else _tensor(result)
        kwargs, first = kwargs or {}, args[0] if args else None
        name = getattr(f, "__name__", "")
        in_place = name in _KEEP_FIRST or (name.endswith("_") and not name.endswith("__"))
        if "out" in kwargs or (in_place and _is_narrow(first)):
            return f(*args, **kwargs)
        if isinstance(first, torch.Tensor) and (first.is_floating_point() or first.is_complex()):
            if f in _CASTS:
                return first.to(_wide(_CASTS[f]))
            convert = _tensor if f in _KEEP_DTYPE else _argument
            args, kwargs = map(convert, args), {k: convert(v) for k, v in kwargs.items()}
        result = f(*args, **kwargs)
        return result if f is torch.Tensor.view else _tensor(result)


def _dtype_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype
    return value if type(value) is torch.dtype else None


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _NARROW


def _wide(dtype: Any) -> Any:
    return getattr(torch, replace_dtype(_NARROW[dtype]))


def _argument(value: Any) -> Any:
    return _wide(value) if type(value) is torch.dtype and value in _NARROW else _tensor(value)


def _tensor(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    if value.requires_grad and value.is_leaf:  # It stays a leaf, as f may differentiate by it.
        return value.detach().to(_wide(value.dtype)).requires_grad_()
    return value.to(_wide(value.dtype))
