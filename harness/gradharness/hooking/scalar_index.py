"""Recognising an index that selects a single element, in any framework."""

from typing import Any

COMPUTED = " at a computed index"  # ends the name of a traced read whose index may vary


def selects_one_element(index: Any, ndim: int) -> bool:
    """Whether `index` gives an integer for each of an array's `ndim` axes, and nothing else."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not ...]
    return 0 < len(parts) == ndim and all(map(is_integer, parts))


def is_integer(part: Any) -> bool:
    """Whether this is an integer or a 0-d array of one. torch takes uint8 for a mask."""
    if hasattr(part, "dtype"):
        return part.ndim == 0 and "int" in (dtype := str(part.dtype)) and dtype != "torch.uint8"
    return hasattr(part, "__index__") and not isinstance(part, bool)
