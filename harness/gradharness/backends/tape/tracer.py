"""The traced array: a value, and the edge of the graph that it came from."""

import dis
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradharness.backends.tape.graph import Edge
from gradharness.backends.tape.libraries import LIBRARY_OF, Function, Library, attribute, map_arrays
from gradharness.backends.tape.namespace import Operators, namespace_of, numpy_name, xp
from gradharness.backends.tape.operations import Operation
from gradharness.hooking.recorder import quiet

RULES: dict[str, Function] = {}  # how to run a function on traced arrays, by dotted name

_METADATA = {"device", "dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"}
_READS = {"item", "tolist"}
_STORES = {dis.opmap[name] for name in ("STORE_SUBSCR", "STORE_SLICE") if name in dis.opmap}


class NotDifferentiable(TypeError):
    """Raised where continuing would lose part of the gradient."""


def no_rule(name: str) -> NotDifferentiable:
    return NotDifferentiable(
        f"{name} has no derivative rule on the tape: write it with xp's other functions, "
        "or give it a rule with gradharness.custom_vjp"
    )


def untraced_target() -> NotDifferentiable:
    return NotDifferentiable(
        "a traced value is written into an array that the tape does not follow, which would lose "
        "its gradient: create that array with xp inside the function, with a floating dtype, "
        "or write into xp.asarray(array, copy=True)"
    )


class State(NamedTuple):
    """A tracer's current contents. A write replaces the state, so saved ones stay valid."""

    value: Any
    edge: Edge | None  # None for a constant


class View(NamedTuple):
    """How to derive a view from the tracer that owns its memory."""

    owner: "Tracer"
    steps: tuple[Function, ...]
    seen: State  # the owner's, when the view was last brought up to date

    def of(self, array: Any) -> Any:
        with quiet():
            for step in self.steps:
                array = step(array)
        return array


class Tracer(Operators):
    __slots__ = ("_state", "alias")

    def __init__(self, value: Any, edge: Edge | None = None) -> None:
        self._state = State(value, edge)
        self.alias: View | None = None

    @property
    def state(self) -> State:
        view = self.alias
        if view is not None and view.seen is not (now := view.owner.state):
            self._state, self.alias = view.of(Tracer(*now)).state, view._replace(seen=now)
        return self._state

    def assign(self, new: Any) -> None:
        """Replace the contents, and so those of every tracer that shares this one's memory."""
        if self.alias is None:
            self._state = new.state if isinstance(new, Tracer) else State(new, None)
        else:
            self.alias.owner.assign(RULES["write_through"](self.alias, new))

    def __getattr__(self, name: str) -> Any:
        if name in Tracer.__slots__ or name.startswith("__array"):
            raise AttributeError(name)
        value, edge = self.state
        if name in _METADATA:
            return getattr(value, name)
        if f".{name}" in RULES:
            return TAPE.functions[f".{name}"].__get__(self)
        if edge is None or name in _READS or not hasattr(value, name):
            return getattr(value, name)
        raise AttributeError(str(no_rule(f"the array attribute {name!r}")))

    T = property(lambda self: xp.transpose(self))
    mT = property(lambda self: xp.matrix_transpose(self))
    real = property(lambda self: xp.real(self))
    imag = property(lambda self: xp.imag(self))

    def __getitem__(self, key: Any) -> Any:
        return TAPE.functions["indexing"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        TAPE.functions["assignment"](self, key, value)

    def __len__(self) -> int:
        return len(self.state.value)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return plain(value) in self.state.value

    def __copy__(self, memo: Any = None) -> Any:
        return xp.copy(self)

    __deepcopy__ = __copy__

    def __bool__(self) -> bool:
        return bool(self.state.value)

    def __int__(self) -> int:
        return int(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def _number(self) -> Any:
        # NumPy does `array[i] = tracer` by converting to a number, which would drop the gradient.
        caller = sys._getframe(2)
        if self.state.edge and caller.f_code.co_code[caller.f_lasti] in _STORES:
            raise untraced_target()
        return self.state.value

    def __repr__(self) -> str:
        return f"Tracer({self.state.value!r})"

    def __format__(self, spec: str) -> str:
        return format(self.state.value, spec)

    def __str__(self) -> str:
        return str(self.state.value)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return namespace_of(LIBRARY_OF[type(self.state.value)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = np.asarray(self.state.value, dtype=dtype, copy=copy)
        if self.state.edge:
            raise NotDifferentiable(
                "a traced array is turned into a plain NumPy array, or written into one, which "
                "would lose its gradient: use xp.asarray and xp's other functions, or give this "
                "code a rule with gradharness.custom_vjp"
            )
        return array

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if vars(np).get(ufunc.__name__) is not ufunc:  # another library's, such as SciPy's
            return without_rule(name, getattr(ufunc, method), args, kwargs)
        return TAPE.functions[name](*args, **kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        name = numpy_name(function)
        result = TAPE.functions[name](*args, **kwargs)
        if name in ("linalg.eig", "linalg.eigvals") and self.device == "cpu":
            # Unlike xp's, NumPy's own can give a real dtype, and tracing must not change that.
            is_real = not np.iscomplexobj(np.linalg.eigvals(self.state.value))
            return map_arrays(xp.real, Tracer, result) if is_real else result
        return result

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        name = kernel.name.removeprefix("cupy_")
        if name != kernel.name and isinstance(getattr(np, name, None), np.ufunc):
            return TAPE.functions[name](*args, **kwargs)
        return without_rule(f"the kernel {kernel.name}", kernel, args, kwargs)


def plain(value: Any) -> Any:
    """Replace each tracer in `value`, or in its lists and tuples, by its array."""
    return map_arrays(lambda tracer: tracer.state.value, Tracer, value)


def has_edge(value: Any) -> bool:
    """Whether `value`, or anything in its lists and tuples, depends on a traced input."""
    if isinstance(value, list | tuple):
        return any(map(has_edge, value))
    return isinstance(value, Tracer) and value.state.edge is not None


def is_inexact(value: Any) -> bool:
    return LIBRARY_OF[type(value)] is not None and value.dtype.kind in "fc"


def constant(value: Any) -> Any:
    """Wrap floating arrays as constant tracers, so that traced values can be written to them."""
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(constant, value))
    return Tracer(value) if not isinstance(value, Tracer) and is_inexact(value) else value


def or_zeros(cotangents: Iterable[Any], primals: Iterable[Any]) -> list[Any]:
    pairs = zip(cotangents, primals, strict=True)
    return [xp.zeros_like(plain(primal)) if g is None else g for g, primal in pairs]


def without_rule(name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function that has no rule, or raise if a gradient would pass through it."""
    if has_edge((args, tuple(kwargs.values()))):
        raise no_rule(name)
    return call_on_values(function, *args, **kwargs)


def call_on_values(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return constant(function(*plain(args), **{key: plain(kwargs[key]) for key in kwargs}))


def _traced(name: str) -> Function:
    """Return the tape's version of a function: its rule, with support for `out=`."""

    def unknown(*args: Any, **kwargs: Any) -> Any:
        return without_rule(name, attribute(xp, name), args, kwargs)

    model = getattr(np, name, None)
    ufunc = model if isinstance(model, np.ufunc) else None
    # A ufunc's aliases ("abs") share the rule that is registered under its name ("absolute").
    rule = RULES.get(ufunc.__name__ if ufunc else name, unknown)

    def function(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None)
        if ufunc and len(args) > ufunc.nin:
            args, out = args[: ufunc.nin], args[ufunc.nin]
        with Operation(name):
            result = rule(*args, **kwargs)
            return result if out is None else RULES["write_out"](out, result)

    return function


TAPE = Library("tape", 2, (Tracer,), _traced)
