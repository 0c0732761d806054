"""Finding which native library is calling the CUDA driver, from this thread's machine stack."""

import ctypes
import functools
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import Literal, NamedTuple

_DEPTH = 96
_DRIVER = re.compile(r"/libcuda\.so")
_CUDA_LIBRARIES = re.compile(r"/libcu(da|dart|blas|blasLt|fft|rand|sparse)\.so")
_FRAMEWORKS = re.compile(
    r"/lib(torch|c10)(_cpu|_cuda|_cuda_linalg|_python)?\.so"
    r"|/(cupy|cupyx|cupy_backends|jaxlib|jax_plugins|jax_cuda\d+_plugin)/"
)
_SOLVERS = re.compile(r"/libcu(solver|dnn)")
# torch's linear algebra and compiled JAX programs. Hooks report what these read for the user.
_ROUTINES = re.compile(r"/libtorch_cuda_linalg|/jaxlib/|/jax_cuda\d+_plugin/")


class Caller(NamedTuple):
    library: str
    # A routine, such as a solver, reads its own status or control flow. Third-party code calls
    # the driver directly, so no hook can see it.
    kind: Literal["routine", "framework", "third_party"]


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def caller() -> Caller:
    """Return the library that made the driver call which this thread is in."""
    addresses = (ctypes.c_void_p * _DEPTH)()
    depth = _process().backtrace(addresses, _DEPTH)
    python = _file_at(ctypes.cast(ctypes.pythonapi.Py_GetVersion, ctypes.c_void_p).value)
    return caller_among([_file_at(address) for address in addresses[:depth]], python)


def caller_among(files: Sequence[str], python: str) -> Caller:
    """Return the driver's caller, given the binary of each frame, innermost first."""
    start = next((i for i, file in enumerate(files) if _DRIVER.search(file)), len(files))
    native = takewhile(lambda file: file != python, files[start:])
    call = [file for file in native if not _CUDA_LIBRARIES.search(file)]
    if not call:
        return Caller("an unknown library", "framework")
    name = PurePath(call[0]).name
    if _SOLVERS.search(call[0]):
        return Caller(name, "routine")
    if not _FRAMEWORKS.search(call[0]):
        return Caller(name or "generated code", "third_party")
    return Caller(name, "routine" if any(map(_ROUTINES.search, call)) else "framework")


@functools.cache
def _file_at(address: int | None) -> str:
    info = _SymbolInfo()
    _process().dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return (info.file or b"").decode(errors="replace")


@functools.cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)
