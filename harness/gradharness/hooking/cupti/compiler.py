"""Compiling the few lines of C that must run without the GIL."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path


def compiled(name: str, *flags: str) -> ctypes.CDLL | None:
    """The C file `name` of this package as a library, or None where it cannot be built."""
    try:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        with tempfile.TemporaryDirectory(prefix="gradharness-") as folder:
            source, built = Path(__file__).with_name(name), f"{folder}/{name}.so"
            command = [*compiler, "-shared", "-fPIC", "-pthread", *flags, str(source), "-o", built]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(built)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
