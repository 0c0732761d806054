"""Compiling the C++ part against the installed torch, and calling it."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path

import torch
from filelock import FileLock

from gradharness.core.cache_folder import cache_folder
from gradharness.core.once import once

DEVICE_COUNT = 2

_HERE = Path(__file__).parent
_SOURCES = [_HERE / name for name in ("device.cpp", "memory.h", "runtime.h")]
_TEXT, _LONG = ctypes.c_char_p, ctypes.c_int64
_PlacementRule = ctypes.CFUNCTYPE(ctypes.c_bool, _TEXT, _TEXT, _LONG, _LONG)
_kept: list[object] = []


class CannotSimulate(RuntimeError):
    """The device type `cuda` cannot be had. The message gives the cause."""


class Kind(IntEnum):
    """How the kernel treats an operator."""

    PLAIN = 0
    PORTABLE = 1  # Its CPU kernel serves any device, so the tensors are passed as they are.
    COPY = 2  # Its tensors may be on different devices.
    NO_INTEGERS = 3  # CUDA refuses an integer as its first argument.


@once
def library() -> ctypes.CDLL:
    """Load the library. It is compiled unless it is cached, by one process while others wait."""
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-DDEVICES={DEVICE_COUNT}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    home = Path(torch.__file__).parent
    headers = f"-I{home / 'include'}", f"-I{sys.base_prefix}/include"  # conda uses the second
    paths = [str(_SOURCES[0]), *headers, f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
    identity = [command, torch.__version__, torch.version.git_version, os.uname().machine]
    key = hashlib.sha256(repr([identity, *map(Path.read_bytes, _SOURCES)]).encode()).hexdigest()
    try:
        with tempfile.TemporaryDirectory(prefix="gradharness-") as scratch:
            built = (cache_folder("torch") or Path(scratch)) / f"device-{key[:24]}.so"
            if not built.exists():
                with FileLock(built.with_suffix(".lock")):
                    if not built.exists():
                        _compile([*command, *paths], built)
            loaded = ctypes.CDLL(str(built))
    except OSError as error:
        raise CannotSimulate(f"its C++ part cannot be built or loaded: {error}") from error
    loaded.get_launches.restype = loaded.get_allocated.restype = loaded.get_peak.restype = _LONG
    return loaded


def _compile(command: list[str], built: Path) -> None:
    partial = built.with_suffix(".partial")
    done = subprocess.run(
        [*command, "-o", str(partial)], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else f"exit status {done.returncode}"
        raise CannotSimulate(f"its C++ part does not compile with {command[0]}: {cause}")
    partial.replace(built)


def install(
    may_be_on_host: Callable[[bytes, bytes, int, int], bool], operators_added: Callable[[], None]
) -> None:
    """Give torch the simulated runtime, and the kernel the two functions that it calls."""
    _kept.extend([_PlacementRule(may_be_on_host), ctypes.CFUNCTYPE(None)(operators_added)])
    library().install(*_kept)


def simulate(operator: str, key: str, kind: Kind) -> None:
    """Make an operator run its CPU kernel for a dispatch key, such as "SparseCUDA"."""
    # As a PyDLL it keeps the GIL, so no other thread of Python's dispatches while tables change.
    _holding_gil().simulate(operator.encode(), key.encode(), host_key(key).encode(), kind.value)


def host_key(key: str) -> str:
    return key.replace("CUDA", "CPU")


@once
def _holding_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(library()._name)
