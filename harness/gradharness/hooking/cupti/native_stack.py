"""Whose compiled code is calling the CUDA driver, from the machine stack of this thread."""

import ctypes
import functools
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath
from typing import Literal, NamedTuple

_DEPTH = 96
_DRIVER = re.compile(r"/libcuda\.so")
_NVIDIAS = re.compile(r"/libcu(da|dart|blas|blasLt|fft|rand|sparse)\.so")
_FRAMEWORKS = re.compile(
    r"/lib(torch|c10)(_cpu|_cuda|_cuda_linalg|_python)?\.so"
    r"|/(cupy|cupyx|cupy_backends|jaxlib|jax_plugins|jax_cuda\d+_plugin)/"
)
_SOLVERS = re.compile(r"/libcu(solver|dnn)")
# torch's linear algebra, and a compiled JAX program, whose reads for the user the hooks find.
_ROUTINES = re.compile(r"/libtorch_cuda_linalg|/jaxlib/|/jax_cuda\d+_plugin/")


class Caller(NamedTuple):
    library: str
    # A routine reads for its own status or control flow; an outsider goes round every hook.
    kind: Literal["routine", "framework", "outsider"]


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def caller() -> Caller:
    addresses = (ctypes.c_void_p * _DEPTH)()
    depth = _process().backtrace(addresses, _DEPTH)
    python = _file_at(ctypes.cast(ctypes.pythonapi.Py_GetVersion, ctypes.c_void_p).value)
    return caller_among([_file_at(address) for address in addresses[:depth]], python)


def caller_among(files: Sequence[str], python: str) -> Caller:
    """`files` holds the binary of each frame, innermost first."""
    start = next((i for i, file in enumerate(files) if _DRIVER.search(file)), len(files))
    call = [f for f in takewhile(lambda f: f != python, files[start:]) if not _NVIDIAS.search(f)]
    if not call:
        return Caller("an unknown library", "framework")
    name = PurePath(call[0]).name
    if _SOLVERS.search(call[0]):
        return Caller(name, "routine")
    if not _FRAMEWORKS.search(call[0]):
        return Caller(name or "generated code", "outsider")
    return Caller(name, "routine" if any(map(_ROUTINES.search, call)) else "framework")


@functools.cache
def _file_at(address: int | None) -> str:
    info = _SymbolInfo()
    _process().dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return (info.file or b"").decode(errors="replace")


@functools.cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)
