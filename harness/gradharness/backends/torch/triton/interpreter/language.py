"""What each piece of a kernel's syntax does, as Triton's compiler defines it.

A compile-time value is a plain Python one here, and anything else a `tl.tensor`.
"""

import builtins
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import triton.language as tl

from gradharness.backends.torch.triton import _private
from gradharness.backends.torch.triton._private import Handle, core
from gradharness.backends.torch.triton.arguments import as_jit_function
from gradharness.backends.torch.triton.interpreter.builder import Builder, numpy_dtype
from gradharness.backends.torch.triton.interpreter.semantic import Divergent, Semantic
from gradharness.backends.torch.triton.interpreter.translation import translated
from gradharness.core.errors import Unsupported

Function = Callable[..., Any]

_KERNELS = (_private.JITFunction, _private.InterpretedFunction)


def plain(value: Any) -> Any:
    """Return a `constexpr` or a `tl.tuple` as the Python value that it holds."""
    if type(value) is tl.constexpr:
        value = value.value
    if type(value) is tl.tuple and not value.type.fields:
        return tuple(map(plain, value.values))
    return value


class Language:
    skips_iterations = False
    plain = staticmethod(plain)

    def __init__(self, builder: Builder, semantic: type[Semantic] = Semantic) -> None:
        self.builder, self.semantic = builder, semantic(builder, self.callee)
        self._callees: dict[object, Function] = {
            range: self.loop,
            tl.range: self.loop,
            tl.static_range: _static_range,
            tl.static_assert: _static_assert,
            tl.static_print: lambda *_, **__: None,
            tl.map_elementwise: self._map_elementwise,
            **dict.fromkeys((tl.multiple_of, tl.max_contiguous, tl.max_constancy), _hint),
        }
        for ours, theirs in [(min, core.builtin_min), (max, core.builtin_max)]:
            self._callees[ours] = self._builtin(theirs)
        self._callees[print] = self._builtin(tl.device_print)

    # Calls

    def callee(self, function: Any) -> Function:
        """Return what to call in place of `function`."""
        function = plain(function)
        if isinstance(function, _KERNELS):
            return translated(as_jit_function(function), self)
        if isinstance(function, MethodType):
            return functools.partial(self.callee(function.__func__), function.__self__)
        if known := self._callees.get(function if _is_hashed_by_identity(function) else None):
            return known
        if getattr(function, "__module__", None) == _private.LIBDEVICE_STUBS:
            return self.callee(_in_libdevice(function.__name__))
        if core.is_builtin(function):
            return self._callees.setdefault(function, self._builtin(function))
        return lambda *args, **kwargs: plain(function(*map(plain, args), **kwargs))

    def _builtin(self, function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        context = {"_semantic": self.semantic, "_generator": self}
        given = {name: value for name, value in context.items() if name in parameters}
        return lambda *args, **kwargs: plain(function(*args, **kwargs, **given))

    def call_JitFunction(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call a kernel for one of Triton's built-in functions, as its code generator would."""
        return self.callee(function)(*args, **kwargs)

    def _map_elementwise(self, function: Any, *args: Any, pack: int = 1) -> Any:
        if plain(pack) != 1:
            raise Unsupported("the interpreter cannot run `tl.map_elementwise` with `pack`")
        results = self.semantic.lanewise(function, self.semantic.broadcast_tensors(*args))
        return results[0] if len(results) == 1 else tuple(results)

    # Expressions

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, tl.tensor):
            if name == "T":
                return self.semantic.permute(owner, (1, 0))
            member = getattr(tl.tensor, name, None)
            if callable(member) and not core.is_builtin(member):  # `x.sum` is `tl.sum`.
                return MethodType(getattr(tl, name, member), owner)
        owner = plain(owner)
        if name == "value" and not hasattr(owner, name):
            return owner
        member = getattr(owner, name)
        if isinstance(member, _KERNELS) and isinstance(owner, core.base_value):
            return MethodType(member, owner)
        return plain(member)

    def item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, tl.tensor):
            slices = list(index) if isinstance(index, tuple) else [index]
            return owner.__getitem__(slices, _semantic=self.semantic)
        return plain(plain(owner)[plain(index)])

    def slice(self, *bounds: Any) -> builtins.slice:
        return builtins.slice(*map(plain, bounds))

    def tuple(self, items: Iterable[Any]) -> builtins.tuple[Any, ...]:
        return builtins.tuple(items)

    def binary(self, name: str, left: Any, right: Any) -> Any:
        if isinstance(left, tl.tensor):
            return getattr(left, f"__{name}__")(right, _semantic=self.semantic)
        if isinstance(right, tl.tensor):
            return getattr(right, f"__r{name}__")(left, _semantic=self.semantic)
        return getattr(operator, f"__{name}__")(plain(left), plain(right))

    def unary(self, name: str, operand: Any) -> Any:
        if isinstance(operand, tl.tensor):
            return getattr(operand, f"__{name}__")(_semantic=self.semantic)
        return getattr(operator, f"__{name}__")(plain(operand))

    def logical(self, name: str, *operands: Callable[[], Any]) -> Any:
        """`and` or `or`: only a compile-time operand cuts it short."""
        tensors = []
        for operand in operands:
            value = plain(operand())
            if isinstance(value, tl.tensor):
                tensors.append(value)
            elif bool(value) == (name == "or"):
                return value
        combine = getattr(self.semantic, f"logical_{name}")
        return functools.reduce(combine, tensors) if tensors else value

    # Statements

    def assigned(self, value: Any) -> Any:
        value = plain(value)
        if type(value) is builtins.tuple:
            return builtins.tuple(map(self.assigned, value))
        return self.semantic.to_tensor(value) if isinstance(value, int | float) else value

    def truth(self, condition: Any) -> bool:
        if not isinstance(condition, tl.tensor):
            return bool(condition)
        if condition.handle.data.size > 1:
            raise Divergent("Boolean value of Tensor with more than one value is ambiguous")
        return bool(condition.handle.data.item())

    def repeats(self, condition: Any) -> bool:
        return self.truth(condition.condition if type(condition) is tl.condition else condition)

    def loop(self, arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Any:
        bounds = [self.semantic.to_tensor(bound) for bound in _bounds(arg1, arg2, step)]
        dtype = functools.reduce(self.semantic.integer_promote_impl, (x.dtype for x in bounds))
        return self.counter(range(*(x.handle.data.item() for x in bounds)), dtype)

    def counter(self, values: Iterable[int], dtype: Any) -> Iterator[Any]:
        for value in values:
            yield tl.tensor(Handle(np.array([value], numpy_dtype(dtype)), dtype), dtype)


def _is_hashed_by_identity(function: object) -> bool:
    return isinstance(function, FunctionType | type) or inspect.isbuiltin(function)


def _in_libdevice(name: str) -> Any:
    if not hasattr(_private.libdevice, name):
        raise AttributeError(f"CUDA's libdevice has no function {name}")
    return getattr(_private.libdevice, name)


def _bounds(first: Any, second: Any, step: Any) -> list[Any]:
    first, second, step = map(plain, (first, second, step))
    return [*((0, first) if second is None else (first, second)), 1 if step is None else step]


def _static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    return range(*_bounds(arg1, arg2, step))


def _static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise _private.StaticAssertionFailure(None, None, plain(msg))


def _hint(input: Any, values: Any) -> Any:
    return input
