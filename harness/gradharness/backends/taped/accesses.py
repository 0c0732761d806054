"""What is the same on the simulated device and on a real one."""

from typing import Any

import numpy as np

from gradharness.tape.libraries import HOST, OWNER, library_among
from gradharness.tape.operations import report

MIXED = "host and device arrays were mixed: move one across with to_device or to_host"


def report_indexing(shape: tuple[int, ...], key: Any, name: str) -> None:
    parts = key if isinstance(key, tuple) else (key,)
    integers = 0
    for part in parts:
        if isinstance(part, list | tuple | range) and not _holds_device_arrays(part):
            part = np.asarray(part)
        library = OWNER[type(part)]
        if library is None or isinstance(part, np.generic):
            integers += isinstance(part, int | np.integer) and not isinstance(part, bool)
            continue
        if library is HOST and part.ndim and part.size:
            report("transfer", name)
        if part.dtype == bool:
            report("host_read", name)
        else:
            integers += not part.ndim
    if shape and integers == len(shape) == sum(part is not ... for part in parts):
        report("scalar_index", name)


def _holds_device_arrays(items: Any) -> bool:
    return library_among(items) not in (None, HOST)
