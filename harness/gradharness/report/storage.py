"""Results as JSON: converting them, and reading `results.json` and journals."""

import dataclasses
import functools
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from gradharness.core.results import CaseInfo, Result, Run
from gradharness.report.folder import JOURNAL, RESULTS

T = TypeVar("T")


def to_plain(value: object) -> Any:
    """Convert dataclasses and NumPy values to data that strict JSON can hold.

    pydantic, which reads them back, cannot write the lone surrogates of a non-UTF-8 file name.
    """
    text = json.dumps(
        value,
        default=lambda part: vars(part) if dataclasses.is_dataclass(part) else part.tolist(),
        ensure_ascii=False,
    )
    text = re.sub("[\ud800-\udfff]", lambda surrogate: rf"\\u{ord(surrogate[0]):x}", text)
    # Only the size of an error can be NaN or infinite, and both mean the largest error.
    return json.loads(text, parse_constant=lambda _: sys.float_info.max)


def from_plain(cls: type[T], data: object) -> T:
    """Validate data as `cls`, the inverse of `to_plain`. Unknown keys are ignored."""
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
        return _run_from_plain(json.loads(file.read_bytes()))
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{file}: not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def read_journal(path: Path) -> Run:
    """Read the results that a killed run had finished."""
    *lines, last = path.read_bytes().split(b"\n")
    with suppress(ValueError):  # The kill may have cut the last line short.
        json.loads(last)
        lines.append(last)
    if not lines:
        raise ValueError(f"{path}: the run was killed before it recorded anything")
    results, cases, problems, number = [], {}, [], 1
    try:
        run = _run_from_plain(json.loads(lines[0]))
        for line in lines[1:]:
            number += 1
            entry = from_plain(dict, json.loads(line))
            if "problem" in entry:
                problems.append(from_plain(str, entry["problem"]))
            else:
                results.append(from_plain(Result, entry.get("result")))
            if "case" in entry:
                case = from_plain(CaseInfo, entry["case"])
                cases[case.name] = case
    except ValueError as error:
        raise ValueError(f"{path}:{number}: not a journal entry: {error}") from None
    return dataclasses.replace(run, results=results, cases=cases, problems=problems, complete=False)


def latest_record(directory: Path) -> Path:
    """Return the folder's journal or its `results.json`, whichever was written last."""
    present = [file for file in (directory / JOURNAL, directory / RESULTS) if file.exists()]
    return max(present, key=lambda file: file.stat().st_mtime_ns, default=directory / RESULTS)


def _run_from_plain(data: object) -> Run:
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


@functools.cache
def _adapter(cls: Any) -> TypeAdapter[Any]:
    return TypeAdapter(cls)
