"""The array libraries behind `xp`, and choosing the one that runs a call."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Function: TypeAlias = Callable[..., Any]


class LazyDict(dict[Any, Any]):
    """A dict that computes missing values. Unlike with a cached method, a hit calls no Python."""

    def __init__(self, compute: Function) -> None:
        self._compute = compute

    def __missing__(self, key: Any) -> Any:
        self[key] = value = self._compute(key)
        return value


@dataclass(eq=False)
class Library:
    """A family of array types, and the functions that take them."""

    name: str
    priority: int  # with mixed arguments, the highest runs the call
    array_types: tuple[type, ...]
    find: Callable[[str], Function]  # by dotted name: "sum", "linalg.solve", "add.at"
    device: Any = None  # None for the tape
    functions: LazyDict = field(init=False)

    def __post_init__(self) -> None:
        self.functions = LazyDict(self.find)
        _libraries.append(self)
        LIBRARY_OF.clear()


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def attribute(module: Any, dotted: str) -> Any:
    return functools.reduce(getattr, dotted.split("."), module)


def _library_of(kind: type) -> Library | None:
    return next((library for library in _libraries if issubclass(kind, library.array_types)), None)


_libraries: list[Library] = []
LIBRARY_OF = LazyDict(_library_of)  # by type; None for a type that is no array


def library_among(values: Iterable[Any], best: Library | None = None) -> Library | None:
    """Return the highest-priority library of the arrays in `values` and its lists and tuples."""
    for value in values:
        library = LIBRARY_OF[type(value)]
        if library is None:
            if isinstance(value, list | tuple):
                best = library_among(value, best)
        elif best is None or library.priority > best.priority:
            best = library
    return best


def library_at(device: Any) -> Library:
    for library in _libraries:
        if type(device) is type(library.device) and device == library.device:
            return library
    raise ValueError(f"unknown device {device!r}: use device_of(x), accelerator(...) or 'cpu'")


def map_arrays(convert: Function, kind: Any, value: Any) -> Any:
    """Convert each instance of `kind` in `value`, which may be nested lists and tuples."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [map_arrays(convert, kind, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def standard(module: Any, name: str) -> Function:
    """Return a function of NumPy or CuPy, wrapped where it departs from the Array API standard."""
    function: Function = attribute(module, name)
    fix = _STANDARD_FIXES.get(name)
    return functools.partial(fix, module, function) if fix else function


def _sort(module: Any, sort: Function, x: Any, axis: Any = -1, **options: Any) -> Any:
    ascending = sort(x, axis)
    return module.flip(ascending, axis) if options.get("descending") else ascending


def _argsort(module: Any, argsort: Function, x: Any, axis: Any = -1, **options: Any) -> Any:
    if not options.get("descending"):
        return argsort(x, axis, kind="stable")
    # Reversed twice, so that ties keep their order.
    backwards = module.flip(argsort(module.flip(x, axis), axis, kind="stable"), axis)
    return (x.size if axis is None else x.shape[axis]) - 1 - backwards


def _limits(_: Any, limits: Function, of: Any) -> Any:
    return limits(of if isinstance(of, type) else getattr(of, "dtype", of))


def _frequencies(_: Any, make: Function, n: int, d: float = 1.0, dtype: Any = None) -> Any:
    return make(n, d).astype(dtype or float, copy=False)


class EigResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


def _complex(x: Any) -> Any:
    return x.astype(np.result_type(x.dtype, np.complex64), copy=False)


_STANDARD_FIXES: dict[str, Function] = {
    # NumPy gives a real dtype if the eigenvalues happen to be real, and CuPy if there are none.
    "linalg.eig": lambda _, eig, a: EigResult(*map(_complex, eig(a))),
    "linalg.eigvals": lambda _, eigvals, a: _complex(eigvals(a)),
    "sort": _sort,
    "argsort": _argsort,
    "finfo": _limits,
    "iinfo": _limits,
    "fft.fftfreq": _frequencies,
    "fft.rfftfreq": _frequencies,
}

# Every library has `asnumpy`, CuPy's name for a copy to the host.
HOST = Library(
    "cpu",
    0,
    (np.ndarray, np.generic),
    lambda name: standard(np, "asarray" if name == "asnumpy" else name),
    "cpu",
)
