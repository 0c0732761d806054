"""Stopping a run on the host, beside a real GPU, before it does harm or proves nothing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from gradharness.backends.torch import _private
from gradharness.core.errors import Unsupported
from gradharness.core.source_lines import is_users

# Their results are defined only up to signs and order, which LAPACK and cuSOLVER choose apart.
_AMBIGUOUS = {"svd", "qr", "geqrf", "eig", "eigh", "eigvals", "lu", "lu_factor", "lu_factor_ex"}


@contextmanager
def stopping_before_kernels() -> Iterator[None]:
    """Raise `Unsupported` inside, before compiled code that is not torch's own is called.

    A CUDA kernel that is handed host memory breaks the context for the rest of the process.
    """
    if sys.getprofile() is not None:
        raise Unsupported("a profiler is running, so calls of CUDA kernels cannot be intercepted")
    sys.setprofile(_inspect_call)
    try:
        yield
    finally:
        sys.setprofile(None)


def _inspect_call(frame: FrameType, event: str, function: Any) -> None:
    if event != "c_call":
        return
    name, module = function.__name__, function.__module__ or "builtins"
    from_user = is_users(frame.f_globals.get("__name__"))
    is_operator = module.startswith(f"{_private.OPS_MODULE}.")
    if is_operator and not module.endswith(".aten") and _serves_any_device(module, name):
        raise Unsupported(f"{name} has one compiled kernel for every device")
    if from_user and (name == "data_ptr" or is_users(module)):
        raise Unsupported(f"{name} may hand host memory to a CUDA kernel")
    if module.startswith("torch") and name.removeprefix("linalg_") in _AMBIGUOUS:
        raise Unsupported(f"{name} may choose other signs there")


def _serves_any_device(module: str, name: str) -> bool:
    operator = f"{module.rpartition('.')[2]}::{name}"
    return any(
        operator in _private.registered_for(key) and not _private.has_python_kernel(operator, key)
        for key in ("CompositeImplicitAutograd", "CompositeExplicitAutograd")
    )
