"""Each operation on NumPy arrays: Triton's own interpreter, and where it differs from a GPU, ours.

Triton's holds bfloat16 and the 8-bit floats as integers, and computes with them as integers.
"""

import dataclasses
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
import triton.language as tl

from gradharness.backends.torch.triton import _private
from gradharness.backends.torch.triton._private import Handle
from gradharness.backends.torch.triton.driver import TARGET
from gradharness.backends.torch.triton.interpreter import libdevice
from gradharness.backends.torch.triton.interpreter.memory import Memory, Update
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported

_DTYPES: dict[str, np.dtype[Any]] = {
    "int1": np.dtype(bool),
    **{name: np.dtype(name) for n in (8, 16, 32, 64) for name in (f"int{n}", f"uint{n}")},
    **{f"fp{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e5": np.dtype(ml_dtypes.float8_e5m2),
}
_POINTER = np.dtype(np.uint64)
_UPDATES: dict[str, Update] = {
    "ADD": np.add,
    "FADD": np.add,
    "XCHG": lambda _, new: new,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "MIN": np.minimum,
    "UMIN": np.minimum,
    "MAX": np.maximum,
    "UMAX": np.maximum,
}


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    scalar = dtype.scalar
    if (known := _DTYPES.get(scalar.name)) is not None:
        return known
    if scalar.is_ptr():
        return _POINTER
    raise Unsupported(f"the interpreter has no dtype {scalar}")


class Builder(_private.InterpreterBuilder):  # type: ignore[misc]
    memory: Memory  # of the launch that is running

    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(
            self.options, sanitize_overflow=False, arch=f"sm{TARGET.arch}"
        )
        self.codegen_fns["min_dot_size"] = _private.min_dot_size(TARGET)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("create_"):
            raise Unsupported(f"the interpreter cannot run Triton's {name.removeprefix('create_')}")
        raise AttributeError(name)

    def create_inline_asm(self, *_: object) -> NoReturn:
        raise Unsupported("the interpreter cannot run inline assembly")

    def create_dot_scaled(self, *_: object) -> NoReturn:
        raise Unsupported("the interpreter cannot run `tl.dot_scaled`")

    # Arithmetic

    def get_bf16(self, value: float) -> Any:
        return Handle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        result = operation(left.data, right.data)
        if result.dtype == bool:  # Triton's would give a comparison the dtype of its operands.
            return Handle(result, tl.int1)
        return Handle(result.astype(left.data.dtype, copy=False), left.dtype.scalar)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return Handle(source.data.astype(numpy_dtype(dtype)), dtype.scalar)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        target, exact = numpy_dtype(dtype), source.data.astype(np.float64)
        if dtype.scalar.is_fp8():  # A GPU saturates.
            largest = float(ml_dtypes.finfo(target).max)
            exact = np.clip(exact, -largest, largest)
        result = exact.astype(target)
        if rounding is not None and rounding.name == "RTZ":
            result.view(f"u{target.itemsize}")[abs(result.astype(np.float64)) > abs(exact)] -= 1
        return Handle(result, dtype.scalar)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        product = x.data.astype(np.float64) * y.data.astype(np.float64)
        return Handle((product + z.data.astype(np.float64)).astype(z.data.dtype), z.dtype.scalar)

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_erf(self, x: Any) -> Any:
        return Handle(libdevice.call("erf", [x.data], x.data.dtype), x.dtype.scalar)

    def create_dot(self, a: Any, b: Any, total: Any, *_: object) -> Any:
        wide = np.promote_types(total.data.dtype, np.int32 if a.dtype.is_int() else np.float32)
        result = a.data.astype(wide) @ b.data.astype(wide) + total.data
        return Handle(result.astype(total.data.dtype), total.dtype.scalar)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: Any, dtype: Any, pure: bool
    ) -> Any:
        result = libdevice.call(symbol, [arg.data for arg in args], numpy_dtype(dtype))
        return Handle(result, dtype.scalar)

    # Memory. Block pointers and tensor descriptors come through these too.

    def create_int_to_ptr(self, address: Any, dtype: Any) -> Any:
        self.memory.require_known(address.data)
        return self.create_bitcast(address, dtype)

    def create_masked_load(self, pointer: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        dtype = pointer.get_element_ty()
        values = np.zeros(pointer.data.shape, numpy_dtype(dtype))  # as an NVIDIA GPU leaves them
        if other is not None:
            values[...] = other.data
        lanes = self._lanes(pointer, mask)
        values[lanes] = self.memory.load(pointer.data[lanes], values.dtype)
        return Handle(values, dtype)

    def create_masked_store(self, pointer: Any, value: Any, mask: Any, *_: Any, **__: Any) -> None:
        lanes = self._lanes(pointer, mask)
        self.memory.store(pointer.data[lanes], _as_stored(value, pointer)[lanes])

    def create_atomic_rmw(self, kind: Any, pointer: Any, value: Any, mask: Any, *_: Any) -> Any:
        return self._atomic(_UPDATES[kind.name], pointer, mask, value)

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *_: Any) -> Any:
        def swap(old: HostArray, wanted: HostArray, new: HostArray) -> HostArray:
            return np.where(old == wanted, new, old)

        return self._atomic(swap, pointer, None, expected, value)

    def create_atomic_load(self, pointer: Any, mask: Any, *_: Any) -> Any:
        return self._atomic(lambda old: old, pointer, mask)

    def create_atomic_store(self, pointer: Any, value: Any, mask: Any, *_: Any) -> None:
        self._atomic(_UPDATES["XCHG"], pointer, mask, value)

    def create_descriptor_reduce(self, kind: Any, descriptor: Any, value: Any, index: Any) -> None:
        pointer, mask = descriptor.materialize_pointers(index)
        self._atomic(_UPDATES[kind.name], pointer, mask, value)

    def _atomic(self, update: Update, pointer: Any, mask: Any, *operands: Any) -> Any:
        dtype, lanes = pointer.get_element_ty(), self._lanes(pointer, mask)
        old = np.zeros(pointer.data.shape, numpy_dtype(dtype))
        given = [_as_stored(operand, pointer)[lanes] for operand in operands]
        old[lanes] = self.memory.update(pointer.data[lanes], old.dtype, update, given)
        return Handle(old, dtype)

    def _lanes(self, pointer: Any, mask: Any) -> HostArray:
        """Return which of the pointers are used."""
        used = np.asarray(True if mask is None else mask.data, bool)
        return used if used.shape == pointer.data.shape else np.full(pointer.data.shape, used)


def _as_stored(value: Any, pointer: Any) -> HostArray:
    values: HostArray = value.data.astype(numpy_dtype(pointer.get_element_ty()), copy=False)
    shape = pointer.data.shape
    return values if values.shape == shape else np.broadcast_to(values, shape)
