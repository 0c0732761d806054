"""The libraries that own arrays, and which of them serves a call."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Function: TypeAlias = Callable[..., Any]


class Memo(dict[Any, Any]):
    """A dict that computes what it lacks. A hit costs no Python call, unlike a cached method."""

    def __init__(self, compute: Function) -> None:
        self._compute = compute

    def __missing__(self, key: Any) -> Any:
        self[key] = value = self._compute(key)
        return value


@dataclass(eq=False)
class Library:
    name: str
    rank: int  # among mixed arguments, the highest serves the call
    array_types: tuple[type, ...]
    find: Callable[[str], Function]  # by dotted name: "sum", "linalg.solve", "add.at"
    device: Any = None
    functions: Memo = field(init=False)

    def __post_init__(self) -> None:
        self.functions = Memo(self.find)
        _libraries.append(self)
        OWNER.clear()


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def attribute(module: Any, dotted: str) -> Any:
    return functools.reduce(getattr, dotted.split("."), module)


def _owner(kind: type) -> Library | None:
    return next((library for library in _libraries if issubclass(kind, library.array_types)), None)


_libraries: list[Library] = []
OWNER = Memo(_owner)  # by type


def library_among(values: Iterable[Any], best: Library | None = None) -> Library | None:
    """The highest-ranking owner of an array in `values`, or in the lists and tuples there."""
    for value in values:
        library = OWNER[type(value)]
        if library is None:
            if isinstance(value, list | tuple):
                best = library_among(value, best)
        elif best is None or library.rank > best.rank:
            best = library
    return best


def library_at(device: Any) -> Library:
    for library in _libraries:
        if type(device) is type(library.device) and device == library.device:
            return library
    raise ValueError(f"unknown device {device!r}: use device_of(x), accelerator(...) or 'cpu'")


def each_array(convert: Function, kind: Any, value: Any) -> Any:
    """`value`, with whatever is a `kind` in it, or in its lists and tuples, converted."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [each_array(convert, kind, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def standard(module: Any, name: str) -> Function:
    """A function of NumPy or CuPy, completed where it falls short of the Array API standard."""
    function: Function = attribute(module, name)
    complete = _COMPLETIONS.get(name)
    return functools.partial(complete, module, function) if complete else function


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


_COMPLETIONS: dict[str, Function] = {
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

# `asnumpy` is how each library gives an array to the host, under CuPy's name for it.
HOST = Library(
    "cpu",
    0,
    (np.ndarray, np.generic),
    lambda name: standard(np, "asarray" if name == "asnumpy" else name),
    "cpu",
)
