"""Running both passes at sizes that no memory could hold, for the kernel launches that they make.

A large tensor has a shape, strides and a device, but no values. Small ones are real, so code that
reads a count or a length from one goes the way that it would.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from gradharness.backends.protocol import FlatFunction, Partial
from gradharness.backends.torch import _private, arrays
from gradharness.backends.torch.dispatching import EnteringCustomOps
from gradharness.backends.torch.new_memory import ALLOCATORS
from gradharness.backends.torch.transforms import vjp
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf, fits_in_outline
from gradharness.core.trees import Array

_META = torch.device("meta")


class Hollow(torch.Tensor):  # type: ignore[misc]
    """A tensor with no values. torch's `meta` device works out what each operation makes of it."""

    __torch_function__ = _private.disabled_torch_function
    meta: Array

    def __new__(cls, meta: Array, device: Any) -> Self:
        hollow: Self = _private.make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        hollow.meta = meta
        return hollow

    def __repr__(self) -> str:
        return f"Hollow({self.meta})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})


class _Outlining(EnteringCustomOps):
    tensor_types = (Hollow,)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _dispatch(op, args, kwargs)


def run_in_outline(f: FlatFunction, leaves: Sequence[Leaf], device: Callable[[Any], Any]) -> None:
    given = [_put(leaf, device(leaf.place)) for leaf in leaves]
    varying = tuple(leaf.grad for leaf in leaves)
    with _Outlining():
        primals = [array for array, varies in zip(given, varying, strict=True) if varies]
        outputs, pullback = vjp(Partial(f, given, varying), primals)
        pullback([torch.full_like(y, 2) if y.requires_grad else None for y in outputs])


def _put(leaf: Leaf, device: Any) -> Array:
    dtype = getattr(torch, leaf.dtype)
    if fits_in_outline(leaf.value.size, inexact=dtype.is_floating_point):
        return arrays.put(leaf, device)
    return Hollow(torch.empty(leaf.value.shape, dtype=dtype, device=_META), device)


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors: list[Array] = []
    _each(tensors.append, [*args, *kwargs.values()])
    metas = {id(tensor): _as_meta(tensor) for tensor in tensors}
    options = {name: _each(lambda x: metas[id(x)], value) for name, value in kwargs.items()}
    if "device" in options:
        options |= {"device": _META, "pin_memory": False}
    any_hollow = any(isinstance(tensor, Hollow) for tensor in tensors)
    try:
        result = op(*_each(lambda x: metas[id(x)], args), **options)
    except RuntimeError as error:  # as when the result depends on values
        if any_hollow:
            raise Unsupported(f"{op} needs the values of a tensor too large to hold") from error
        return op(*args, **kwargs)
    fit: list[bool] = []
    _each(lambda x: fit.append(fits_in_outline(x.numel(), inexact=x.is_floating_point())), result)
    if not any_hollow and (all(fit) or op.is_view):
        real = op(*args, **kwargs)
        return real.zero_() if op in ALLOCATORS else real  # Most programs will not run to fill it.
    device = kwargs.get("device") or max((x.device for x in tensors), key=lambda d: d.type != "cpu")
    written = {id(metas[id(tensor)]): tensor for tensor in tensors}
    return _each(lambda x: written[id(x)] if id(x) in written else Hollow(x, device), result)


def _as_meta(tensor: Array) -> Array:
    if isinstance(tensor, Hollow):
        return tensor.meta
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = torch.empty(size, dtype=tensor.dtype, device=_META)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _each(change: Callable[[Array], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_each(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value
