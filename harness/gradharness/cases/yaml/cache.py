"""Parsed files kept as JSON, since parsing YAML is nearly all of the cost of loading."""

import contextlib
import functools
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


def cached(folder: Path, file: Path, content: bytes, parse: Callable[[], Any]) -> Any:
    """What `parse` gives for this file's content. Trouble with the folder only costs time."""
    # One entry for each file, so that editing a file does not fill the folder.
    entry = folder / f"{_digest(os.fsencode(file)).decode()}.json"
    stamp = _digest(_own_source() + content)
    with contextlib.suppress(OSError, ValueError):
        header, _, body = entry.read_bytes().partition(b"\n")
        if header == _header(stamp, body):
            return json.loads(body)
    parsed = parse()
    body = json.dumps(parsed).encode()
    # The checksum exposes a write that was cut short or mixed with another.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(_header(stamp, body) + b"\n" + body)
    return parsed


def _header(stamp: bytes, body: bytes) -> bytes:
    return b"%s %d" % (stamp, zlib.crc32(body))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).hexdigest().encode()


@functools.cache
def _own_source() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    # The interpreter decides what is a syntax error.
    return _digest(b"".join([sys.version.encode(), *(path.read_bytes() for path in sources)]))
