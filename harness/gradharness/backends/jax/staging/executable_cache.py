"""Compiled programs, kept in memory and in the user's cache folder.

JAX's persistent cache is set up once per process and belongs to the user, so we do not use it.
"""

import contextlib
import functools
import os
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_IN_MEMORY = 256  # programs; each holds memory mappings, of which a process may have only so many
_ON_DISK = 512 * 2**20  # bytes
_LARGEST = 4 * 2**20  # bytes; a larger program has the user's data in it as constants
_SUFFIX = ".xla"


def cached(key: str, client: Any, devices: Any, options: Any, build: Callable[[], Any]) -> Any:
    """Return the executable for `key`, JAX's digest of program, options, compiler and hardware."""
    if not (slot := _slot(key, devices)):
        folder = cache_folder()
        file = folder / f"{key.rpartition('-')[2]}{_SUFFIX}" if folder else None
        executable = _load(file, client, devices, options) if file else None
        if executable is None:
            executable = build()
            if file:
                _save(file, executable)
        slot.append(executable)
    return slot[0]


@functools.lru_cache(_IN_MEMORY)
def _slot(key: str, devices: Any) -> list[Any]:
    return []


def cache_folder() -> Path | None:
    """Return the folder, or None if it is switched off or unusable, which only costs time."""
    chosen = os.environ.get("GRADHARNESS_CACHE")
    if chosen is None:
        chosen = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/gradharness"
    return _prepared(chosen) if chosen else None


@functools.cache
def _prepared(root: str) -> Path | None:
    try:
        folder = Path(root).expanduser().absolute() / "jax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    # The files are machine code, so nobody else may be able to put one there.
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    with contextlib.suppress(OSError):
        _prune(folder)
    return folder


def _prune(folder: Path) -> None:
    """Delete the programs that have gone unused for longest."""
    with os.scandir(folder) as entries:
        files = [(e.stat(), e.path) for e in entries if e.name.endswith(_SUFFIX)]
    room = _ON_DISK
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        room -= status.st_size
        if room < 0:
            Path(path).unlink(missing_ok=True)


def _load(file: Path, client: Any, devices: Any, options: Any) -> Any:
    try:
        program = zlib.decompress(file.read_bytes())  # Its checksum detects a damaged file.
        os.utime(file)
        return client.deserialize_executable(program, devices, options)
    except (OSError, zlib.error, jax.errors.JaxRuntimeError):
        return None


def _save(file: Path, executable: Any) -> None:
    with contextlib.suppress(OSError, jax.errors.JaxRuntimeError):
        program = executable.serialize()
        if len(program) <= _LARGEST:
            # Written under another name first, since other workers read the same folder.
            with tempfile.NamedTemporaryFile(dir=file.parent, suffix=_SUFFIX, delete=False) as new:
                new.write(zlib.compress(program, 1))
            Path(new.name).replace(file)
