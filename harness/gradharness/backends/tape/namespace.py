"""`xp` and Python's operators, for host, device and traced arrays alike."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np

from gradharness.backends.tape.libraries import (
    HOST,
    LIBRARY_OF,
    Function,
    Library,
    attribute,
    library_among,
    library_at,
)
from gradharness.backends.tape.operations import Operation, report, thread
from gradharness.core.leaves import GAP
from gradharness.hooking.allocations import wants_poison
from gradharness.hooking.recorder import quiet
from gradharness.hooking.widening import NARROW, is_widened, replace_dtype

_CONVERTERS = {"array", "asanyarray", "asarray", "ascontiguousarray", "from_dlpack"}
_LIKES = {"empty_like", "full_like", "ones_like", "zeros_like"}
_CREATORS = {"arange", "empty", "eye", "full", "identity", "linspace", "ones", "zeros"}
_TAKE_A_DEVICE = {*_CONVERTERS, *_LIKES, *_CREATORS, "astype", "fft.fftfreq", "fft.rfftfreq"}
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")

# Set while tracing. It wraps new arrays as tracers, so that traced values can be written to them.
new_array_wrapper: ContextVar[Function | None] = ContextVar("new_array_wrapper", default=None)


@contextmanager
def wrapping_new_arrays(wrap: Function | None) -> Iterator[None]:
    token = new_array_wrapper.set(wrap)
    try:
        yield
    finally:
        new_array_wrapper.reset(token)


class Namespace(ModuleType):
    """NumPy's and the Array API's names. A call goes to its arrays' library, else to `default`."""

    __array_api_version__ = "2025.12"

    def __init__(self, default: Library, prefix: str = "") -> None:
        # Packages such as array-api-extra dispatch on this name. Under CuPy's they call `isclose`
        # and the like, where their generic code would read from the device through masks.
        name = "gradharness.xp" if default is HOST else "array_api_compat.cupy"
        super().__init__(f"{name}.{prefix}".rstrip("."))
        self._default, self._prefix = default, prefix
        if not prefix:
            self.ndarray = default.array_types[0]
            self.asnumpy = _dispatcher("asnumpy", default)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        vars(self)[name] = member = self._member(self._prefix + name)
        return member

    def __dir__(self) -> list[str]:
        return dir(attribute(np, self._prefix[:-1]) if self._prefix else np)

    def __array_namespace_info__(self) -> "_Info":
        return _Info(self._default)

    def _member(self, name: str) -> Any:
        model = attribute(np, name)
        if isinstance(model, ModuleType):
            return Namespace(self._default, f"{name}.")
        if not callable(model) or (isinstance(model, type) and name not in ("finfo", "iinfo")):
            return model
        if name in _TAKE_A_DEVICE:
            return _device_dispatcher(name, self._default)
        function = _dispatcher(name, self._default)
        for method in _UFUNC_METHODS if isinstance(model, np.ufunc) else ():
            setattr(function, method, _dispatcher(f"{name}.{method}", self._default))
        return function


def _dispatcher(name: str, default: Library) -> Function:
    """Return `xp.<name>`, which calls that function in the library of its arguments."""

    def function(*args: Any, **kwargs: Any) -> Any:
        library = library_among(args)
        if kwargs:
            library = library_among(kwargs.values(), library)
        run = (library or default).functions[name]
        if thread.counts is None:
            return run(*args, **kwargs)
        with Operation(name):
            return run(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    return function


def _device_dispatcher(name: str, default: Library) -> Function:
    """Return `xp.<name>` for a function that takes `device=`."""
    follows_its_input = name in _LIKES or name == "astype"

    def function(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        if is_widened():
            args, kwargs = tuple(map(widened, args)), {k: widened(v) for k, v in kwargs.items()}
        source = library_among((args, tuple(kwargs.values())))
        if source is not None and source.device is None:  # traced
            wanted = default.device if device is None and default is not HOST else device
            return source.functions[name](
                *args, device=device if follows_its_input else wanted, **kwargs
            )
        if device is not None:
            target = library_at(device)
        elif source is not None and (follows_its_input or source.priority > default.priority):
            target = source
        else:
            target = default
        with Operation(name):
            made = _make(name, source or target, target, args, kwargs)
        if name in ("empty", "empty_like"):
            _fill_as_asked(made)
        wrap = new_array_wrapper.get()
        return wrap(made) if wrap and not (args and made is args[0]) else made

    function.__name__ = function.__qualname__ = name
    return function


def _fill_as_asked(array: Any) -> None:
    if (poisoned := wants_poison()) is not None:
        with quiet():
            array.fill((np.nan if poisoned else GAP) if array.dtype.kind in "fc" else poisoned)


def widened(value: Any) -> Any:
    """Return what stands for a narrow dtype in a widened run, and any other value as it is."""
    is_dtype = isinstance(value, np.dtype | str) or (
        isinstance(value, type) and issubclass(value, np.inexact)
    )
    if not is_dtype or not is_widened():
        return value
    name = value if isinstance(value, str) else np.dtype(value).name
    return np.dtype(replace_dtype(name)) if name in NARROW else value


def _make(name: str, source: Library, target: Library, args: Any, kwargs: dict[str, Any]) -> Any:
    """Create an array in `target` from arguments in `source`."""
    if source is target:
        return target.functions[name](*args, **kwargs)
    if name in _LIKES:
        model, *rest = args
        dtype = kwargs.get("dtype") or model.dtype
        return target.functions[name.removesuffix("_like")](model.shape, *rest, dtype=dtype)
    if target is HOST:
        report("transfer", name)
        with quiet():
            return source.functions["asnumpy"](source.functions[name](*args, **kwargs))
    if name == "astype":
        return target.functions["asarray"](source.functions[name](*args, **kwargs))
    return target.functions[name](*args, **kwargs)


class _Info:
    """The standard's inspection interface. Dtypes and capabilities are NumPy's everywhere."""

    def __init__(self, default: Library) -> None:
        self._default, self._numpy = default, np.__array_namespace_info__()

    def capabilities(self) -> Any:
        return self._numpy.capabilities()

    def default_device(self) -> Any:
        return self._default.device

    def devices(self) -> tuple[Any, ...]:
        return tuple(library.device for library in dict.fromkeys((self._default, HOST)))

    def default_dtypes(self, *, device: Any = None) -> Any:
        return self._numpy.default_dtypes()

    def dtypes(self, *, device: Any = None, kind: Any = None) -> Any:
        return self._numpy.dtypes(kind=kind)


@functools.cache
def namespace_of(library: Library) -> Any:
    return Namespace(library)


def numpy_name(function: Any) -> str:
    """Return the dotted name of one of NumPy's functions."""
    module = (getattr(function, "__module__", None) or "numpy").removeprefix("numpy")
    return f"{module}.{function.__name__}".lstrip(".")


xp = namespace_of(HOST)


ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "ne": "not_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}


class Operators:
    """Python's operators in terms of `xp`, for `SimArray` and `Tracer`."""

    __slots__ = ()
    __hash__: Any = None

    def __divmod__(self, other: Any) -> Any:
        return xp.floor_divide(self, other), xp.remainder(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return xp.floor_divide(other, self), xp.remainder(other, self)


def _binary(apply: Function) -> Function:
    def method(self: Any, other: Any) -> Any:
        # Any other operand, such as the user's own wrapper, gets to try its reflected operator.
        known = LIBRARY_OF[type(other)] or isinstance(other, float | int | Number | list | tuple)
        return apply(self, other) if known else NotImplemented

    return method


def _define_operators() -> None:
    for operator, name in (ARITHMETIC | COMPARISONS).items():
        setattr(Operators, f"__{operator}__", _binary(getattr(xp, name)))
    for operator, name in ARITHMETIC.items():
        f = getattr(xp, name)
        setattr(Operators, f"__r{operator}__", _binary(lambda x, y, f=f: f(y, x)))
        setattr(Operators, f"__i{operator}__", _binary(lambda x, y, f=f: f(x, y, out=x)))
    for operator, name in UNARY.items():
        setattr(Operators, f"__{operator}__", getattr(xp, name))


_define_operators()
