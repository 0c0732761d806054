"""Guard events of indexing, which are the same on the simulated device and in CuPy."""

from typing import Any

import numpy as np

from gradharness.backends.tape.libraries import HOST, LIBRARY_OF, library_among
from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.operations import Operation, report
from gradharness.hooking.scalar_index import is_integer, selects_one_element

MIXED_DEVICES = "host and device arrays were mixed: move one across with to_device or to_host"


def report_indexing(ndim: int, key: Any, name: str) -> None:
    """Report the uploads, reads and scalar indexing that `array[key]` causes on a GPU."""
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, list | tuple | range) and library_among(part) in (None, HOST):
            part = np.asarray(part)
        library = LIBRARY_OF[type(part)]
        if library is HOST and part.ndim and part.size:
            report("transfer", name)
        if isinstance(part, bool) or (library and part.dtype == bool):
            report("host_read", name)  # The host must read the mask to learn the result's size.
    if selects_one_element(key, ndim):
        report("scalar_index", name)


def is_scalar_take_or_put(
    name: str, x: Any, /, indices: Any = (), *args: Any, **options: Any
) -> bool:
    """Whether a call is `take` or `put` with a single integer, which is scalar indexing."""
    if name not in ("take", "put") or not is_integer(indices):
        return False
    axis = options.get("axis", args[0] if args else None)
    return name == "put" or axis is None or x.ndim == 1


def unstack(x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    """Unstack by iterating, as one operation. For a vector, that is scalar indexing."""
    with Operation("unstack"):
        return tuple(xp.moveaxis(x, axis, 0))
