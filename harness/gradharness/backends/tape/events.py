"""Guard events of indexing, which are the same on the simulated device and in CuPy."""

from typing import Any

import numpy as np

from gradharness.backends.tape.libraries import HOST, LIBRARY_OF, library_among
from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.operations import Operation, report

MIXED_DEVICES = "host and device arrays were mixed: move one across with to_device or to_host"


def report_indexing(shape: tuple[int, ...], key: Any, name: str) -> None:
    """Report the uploads, reads and scalar indexing that `array[key]` causes on a GPU."""
    parts = key if isinstance(key, tuple) else (key,)
    integers = 0
    for part in parts:
        if isinstance(part, list | tuple | range) and library_among(part) in (None, HOST):
            part = np.asarray(part)
        library = LIBRARY_OF[type(part)]
        if library is None and not isinstance(part, int):
            continue
        if library is HOST and part.ndim and part.size:
            report("transfer", name)
        if isinstance(part, bool) or (library and part.dtype == bool):
            report("host_read", name)  # The host must read the mask to learn the result's size.
        else:
            integers += not getattr(part, "ndim", 0)
    if shape and integers == len(shape) == sum(part is not ... for part in parts):
        report("scalar_index", name)


def picks_one_element(name: str, x: Any, /, indices: Any = (), *args: Any, **options: Any) -> bool:
    """Whether a call is `take` or `put` with a single integer, which is scalar indexing."""
    if name not in ("take", "put") or getattr(indices, "ndim", not isinstance(indices, int)):
        return False
    axis = options.get("axis", args[0] if args else None)
    return name == "put" or axis is None or x.ndim == 1


def unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    """Unstack by iterating, as one operation. For a vector, that is scalar indexing."""
    with Operation("unstack"):
        return tuple(xp.moveaxis(x, axis, 0))
