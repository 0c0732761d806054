"""Running f in float64 throughout, whatever dtypes it casts to or allocates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from gradharness.backends.jax import _private
from gradharness.backends.jax._private import Call, hooked
from gradharness.backends.jax.jaxprs import walk
from gradharness.backends.jax.stack_frames import jax_frames
from gradharness.core.trees import Array
from gradharness.hooking.patching import SharedPatch
from gradharness.hooking.widening import NARROW, replace_dtype

# Part of the key of JAX's caches, so that no trace crosses between widened runs and others.
_WIDENED = jax.make_user_context(False)
_ALLOCATORS = {"zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like"}


@contextmanager
def hooks_installed() -> Iterator[None]:
    with _hooks, _WIDENED(True):
        yield


def narrow_dtypes(jaxpr: Any) -> set[str]:
    """Return the narrow dtypes that a program makes of 64-bit arrays."""
    return {
        name
        for step in walk(jaxpr)
        if any(_is_data(var.aval) for var in step.equation.invars)
        for var in step.equation.outvars
        if (name := str(getattr(var.aval, "dtype", None))) in NARROW
    }


def _is_data(value: Any) -> bool:
    """Return whether this is a 64-bit array. A weak one is a number that follows its neighbour."""
    is_wide = str(getattr(value, "dtype", None)) in ("float64", "complex128")
    return is_wide and not getattr(value, "weak_type", True)


def _is_narrow(dtype: Any) -> bool:
    plain = dtype is not None and not jax.dtypes.issubdtype(dtype, jax.dtypes.extended)
    return bool(_WIDENED.value and plain and jnp.dtype(dtype).name in NARROW)


def _wide(dtype: Any) -> Any:
    return jnp.dtype(replace_dtype(jnp.dtype(dtype).name))


def _converted(call: Call, operand: Any, dtype: Any) -> Array:
    return call(new_dtype=_wide(dtype)) if _is_narrow(dtype) and _is_data(operand) else call()


def _multiplied(call: Call, lhs: Any, dtype: Any) -> Array:
    narrows = _is_narrow(dtype) and _is_data(lhs)
    return call(preferred_element_type=_wide(dtype)) if narrows else call()


def _allocated(call: Call, dtype: Any) -> Array:
    """Widen the user's own buffers and loop carries. JAX's must match their neighbours."""
    if not _is_narrow(dtype):
        return call()
    outermost = [frame.f_code.co_name for frame in jax_frames()][-1:]
    return call(dtype=_wide(dtype)) if _ALLOCATORS.intersection(outermost) else call()


_hooks = SharedPatch(
    lambda: [
        hooked(_private.lax, "_convert_element_type", _converted, "operand", "new_dtype"),
        hooked(_private.lax, "dot", _multiplied, "lhs", "preferred_element_type"),
        hooked(_private.lax, "full", _allocated, "dtype"),
    ]
)
