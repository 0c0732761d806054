"""A tensor that acts as a NumPy array, so that a check's arithmetic runs on its device.

NumPy decides each result's dtype, and a single number comes back as a NumPy scalar. Whatever is not
in the tables here is done by NumPy on a copy. That copy is read-only, so no write is lost in it.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import torch

from gradharness.backends.torch import _private
from gradharness.core.device_arrays import DeviceArray
from gradharness.core.dtypes import HostArray
from gradharness.core.trees import Array
from gradharness.hooking.recorder import quiet

P = ParamSpec("P")
T = TypeVar("T")

_NAMES = ("bool", "int16", "int32", "int64", "float16", "float32", "float64")
_TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}
_SAME_NAME = (
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "square", "copysign"),
    *("maximum", "minimum", "isfinite", "isnan", "bitwise_and", "bitwise_or"),
    *("not_equal", "less", "less_equal", "greater", "greater_equal"),
)
_UFUNCS = {getattr(np, name): getattr(torch, name) for name in _SAME_NAME}
_UFUNCS |= {np.equal: torch.eq, np.invert: torch.bitwise_not}


def unobserved(work: Callable[P, T]) -> Callable[P, T]:
    """Hide the harness's own operations from the guards, and from torch's function modes."""

    @functools.wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with quiet(), _private.DisableTorchFunction():
            return work(*args, **kwargs)

    return run


def _reduction(name: str, of_floats: bool) -> Callable[..., Any]:
    @unobserved
    def reduce(self: "TensorArray", *args: Any, **kwargs: Any) -> Any:
        is_plain = not args and kwargs.keys() <= ({"initial"} if name == "max" else set())
        if not (is_plain and self.size) or (of_floats and self.dtype.kind != "f"):
            return getattr(np.asarray(self), name)(*_on_host(args), **_on_host(kwargs))
        result = _wrap(getattr(torch, name)(self.tensor))
        return result.max(**kwargs) if kwargs else result

    return reduce


class TensorArray(DeviceArray):
    def __init__(self, tensor: Array) -> None:
        self.tensor, self.dtype = tensor, _NUMPY_DTYPES[tensor.dtype]
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.itemsize = self.dtype.itemsize

    all, any, sum = (_reduction(name, False) for name in ("all", "any", "sum"))
    argmax, max, mean = (_reduction(name, True) for name in ("argmax", "max", "mean"))

    @unobserved
    def rounded(self, dtype: str) -> HostArray:
        return copy_of(self.tensor.to(getattr(torch, dtype)), self.tensor.device)

    @unobserved
    def random_factors(self, seed: int) -> Any:
        device = self.tensor.device
        numbers = torch.empty(self.shape, dtype=torch.float32, device=device)
        numbers.uniform_(-0.5, 0.5, generator=torch.Generator(device).manual_seed(seed))
        return _wrap(numbers.add_(numbers.new_full((), 0.5).copysign(numbers)))

    @unobserved
    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        if np.dtype(dtype) not in _TORCH_DTYPES:
            return np.asarray(self).astype(dtype)
        return _wrap(self.tensor.to(_TORCH_DTYPES[np.dtype(dtype)], copy=copy))

    @unobserved
    def view(self, dtype: Any) -> Any:
        if np.dtype(dtype) not in _TORCH_DTYPES:
            return np.asarray(self).view(dtype)
        return _wrap(self.tensor.view(_TORCH_DTYPES[np.dtype(dtype)]))

    @unobserved
    def reshape(self, *shape: Any) -> Any:
        return _wrap(self.tensor.reshape(*shape))

    def ravel(self) -> Any:
        return self.reshape(-1)

    def copy(self) -> Any:
        return self.astype(self.dtype)

    @property
    def real(self) -> "TensorArray":
        return self

    @property
    @unobserved
    def mT(self) -> Any:
        return _wrap(self.tensor.mT)

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    @unobserved
    def __getitem__(self, index: Any) -> Any:
        return _wrap(self.tensor[self._index(index)])

    @unobserved
    def __setitem__(self, index: Any, values: Any) -> None:
        self.tensor[self._index(index)] = self._beside(values, self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # NumPy would take the address of a copy that is then freed.
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    @unobserved
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        array = np.asarray(self.tensor.to("cpu", copy=True).numpy(), dtype)
        if not copy:
            array.flags.writeable = False
        return array

    @unobserved
    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        out = kwargs.get("out", [None])[0]
        is_plain = method == "__call__" and kwargs.keys() <= {"out", "dtype"}
        if is_plain and ufunc in _UFUNCS and not isinstance(out, np.ndarray):
            signature = (*[None] * ufunc.nin, kwargs.get("dtype"))
            dtypes = ufunc.resolve_dtypes((*map(_dtype_of, inputs), None), signature=signature)
            if all(dtype in _TORCH_DTYPES for dtype in dtypes):
                operands = [*map(self._beside, inputs, dtypes)]
                if out is None:
                    return _wrap(_UFUNCS[ufunc](*operands))
                if ufunc.nin == 2 and operands[0].shape == out.shape:  # Else torch would resize it.
                    _UFUNCS[ufunc](*operands, out=out.tensor)
                else:
                    out.tensor.copy_(_UFUNCS[ufunc](*operands))
                return out
        if not isinstance(out, TensorArray):
            return getattr(ufunc, method)(*_on_host(inputs), **_on_host(kwargs))
        out[...] = ufunc(*_on_host(inputs), **_on_host(kwargs | {"out": np.array(out)}))
        return out

    @unobserved
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = NotImplemented if kwargs else self._plain_call(function, *args)
        if result is NotImplemented:
            return function(*_on_host(args), **_on_host(kwargs))
        return result

    def _plain_call(self, function: Any, *args: Any) -> Any:
        """Return the result of a NumPy function, if the device can work it out."""
        tensor = self.tensor
        match function.__name__, args:
            case "empty" | "zeros" as name, [size]:
                return _wrap(getattr(tensor, f"new_{name}")(size, dtype=torch.float64))
            case "zeros_like" | "ones_like" as name, [_]:
                return _wrap(getattr(torch, name)(tensor))
            case "any" | "ravel" as name, [_]:
                return getattr(self, name)()
            case "iscomplexobj", [_]:
                return False
            case "count_nonzero", [_]:
                return _wrap(tensor.count_nonzero())
            case "flatnonzero", [_]:
                return _wrap(tensor.ravel().nonzero().ravel())
            case "flip", [_]:
                return _wrap(tensor.flip(list(range(self.ndim))))
            case "array_split", [_, int(count)]:
                return [*map(_wrap, tensor.tensor_split(count))]
            case "broadcast_to", [_, shape]:
                return _wrap(tensor.expand(shape))
            case "array_equal", [one, other]:
                return one.shape == other.shape and bool((one == other).all())
            case "einsum", ["i,i", one, other] if one.dtype == other.dtype == np.float64:
                return _wrap(torch.dot(*(self._beside(x, self.dtype) for x in (one, other))))
            case "where", [chosen, *both] if both:
                dtype = np.result_type(*(x.dtype if hasattr(x, "dtype") else x for x in both))
                if dtype in _TORCH_DTYPES:
                    mask = self._beside(chosen, np.dtype(bool))
                    return _wrap(torch.where(mask, *(self._beside(x, dtype) for x in both)))
        return NotImplemented

    def _beside(self, values: Any, dtype: np.dtype[Any]) -> Array:
        """Return any values as a tensor on this one's device."""
        if isinstance(values, TensorArray):
            return values.tensor.to(self.tensor.device, _TORCH_DTYPES[dtype])
        array = np.require(values, dtype, ["C", "W"])
        if array.ndim:
            return torch.from_numpy(array).to(self.tensor.device)
        # A copy would wait for the device, and torch divides by a number through its reciprocal.
        return self.tensor.new_full((), array.item(), dtype=_TORCH_DTYPES[dtype])

    def _index(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return tuple(map(self._index, index))
        is_array = isinstance(index, np.ndarray | TensorArray)
        return self._beside(index, index.dtype) if is_array else index


@unobserved
def copy_of(tensor: Array, device: Any) -> HostArray:
    """Return a real floating tensor's values as an array on a device. bfloat16 comes as float32."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return cast(HostArray, TensorArray(tensor.detach().to(device, dtype, copy=True).contiguous()))


def _wrap(tensor: Array) -> Any:
    return TensorArray(tensor) if tensor.ndim else _NUMPY_DTYPES[tensor.dtype].type(tensor.item())


def _dtype_of(operand: Any) -> Any:
    """Return what `resolve_dtypes` takes: for a Python number its type, which yields to a dtype."""
    if type(operand) in (int, float, complex):
        return type(operand)
    return operand.dtype if isinstance(operand, TensorArray) else np.asarray(operand).dtype


def _on_host(tree: Any) -> Any:
    return _private.tree_map_only(TensorArray, np.asarray, tree)
