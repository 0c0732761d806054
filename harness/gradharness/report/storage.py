"""Results as JSON: plain data out, validated dataclasses back in."""

import dataclasses
import functools
import json
import math
import os
import sys
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from gradharness.core.results import Run

RESULTS, PAGE, SUMMARY = "results.json", "index.html", "summary.md"

T = TypeVar("T")


def to_plain(obj: object) -> dict[str, Any]:
    """A dataclass as what strict JSON, and the wire between xdist's processes, can hold."""
    return cast(dict[str, Any], _plain(obj))


def from_plain(cls: type[T], data: object) -> T:
    """The inverse of `to_plain`. Keys that `cls` does not have are ignored."""
    try:
        return cast(T, _adapter(cast(Any, cls)).validate_python(data))
    except ValidationError as invalid:
        first = invalid.errors()[0]
        where = ".".join(map(str, first["loc"])) or cls.__name__.lower()
        raise ValueError(f"{where}: {first['msg']}") from None


def load_run(path: str | Path) -> Run:
    """Read a `results.json`, or the one in a folder."""
    file = Path(path, RESULTS) if Path(path).is_dir() else Path(path)
    try:
        return run_from_plain(json.loads(file.read_bytes()))
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{file}: not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def run_from_plain(data: object) -> Run:
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError('not results of gradharness: expected an object with the key "format"')
    if data["format"] != Run.format:
        raise ValueError(
            f"results in format {data['format']!r}, but this gradharness reads format "
            f"{Run.format}: if they come from a newer release, upgrade"
        )
    run = from_plain(Run, data)
    if any(result.machine not in range(len(run.machines) or 1) for result in run.results):
        raise ValueError("a result names a machine that `machines` does not list")
    return run


def write_atomically(path: str | Path, text: str) -> None:
    """A reader sees the old file or the new one, never half of either."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(_encode(text))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _encode(text: str) -> bytes:
    # A file name that is not UTF-8 reaches Python as lone surrogates.
    return text.encode(errors="backslashreplace")


def _plain(value: Any) -> Any:
    if value is None or type(value) in (int, bool):
        return value
    if isinstance(value, str):
        return str(value) if value.isascii() else _encode(value).decode()
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return dict(zip(map(_plain, value), map(_plain, value.values()), strict=True))
    if isinstance(value, float):
        # Only an error can be NaN or infinite, and both mean "as wrong as can be".
        return float(value) if math.isfinite(value) else sys.float_info.max
    if dataclasses.is_dataclass(value):
        return {name: _plain(item) for name, item in vars(value).items()}
    return _plain(value.tolist())  # NumPy's scalars and arrays


@functools.cache
def _adapter(cls: Any) -> TypeAdapter[Any]:
    return TypeAdapter(cls)
