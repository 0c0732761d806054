"""What counts as one element, and hooks on the functions that are indexing by another name."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import array_api_compat.torch
import torch
from torch.jit._builtins import _find_builtin, _register_builtin

from gradharness.backends.torch.hooks.events import report_element
from gradharness.backends.torch.hooks.origins import current_phase
from gradharness.backends.torch.untraced import untraced
from gradharness.core.source_lines import site_among
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function, Interception
from gradharness.hooking.recorder import record

Test: TypeAlias = Callable[..., bool]  # takes the result, and then the arguments

_functorch = torch._C._functorch


def holds_elements(tensor: Array) -> bool:
    """Whether a 0-d part of this tensor is a single element on the device."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return False  # Under vmap it is a whole column.
        tensor = _functorch.get_unwrapped(tensor)
    stand_in = isinstance(tensor, torch._subclasses.FakeTensor)  # as the compiler traces with
    return not (tensor.is_cpu or tensor.is_meta or stand_in)


def is_one_element(tensor: Array, index: Any) -> bool:
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not ...]
    return 0 < len(parts) == tensor.ndim and all(map(_is_integer, parts)) and holds_elements(tensor)


def _is_integer(part: Any) -> bool:
    if hasattr(part, "ndim"):
        return part.ndim == 0 and not str(part.dtype).endswith(("bool", "torch.uint8"))
    return hasattr(part, "__index__") and not isinstance(part, bool)


def _takes_one(result: Array, /, *_: Any, **__: Any) -> bool:
    return bool(result.ndim == 0)


def _replaces_one(result: Array, /, *_: Any, **__: Any) -> bool:
    return bool(result.ndim == 1)


def _puts_one(
    _result: Array, _tensor: Any = None, /, index: Any = None, *_: Any, **__: Any
) -> bool:
    return _is_integer(index)


def _assigns_one(
    result: Array, _tensor: Any = None, /, indices: Any = (), *_: Any, **__: Any
) -> bool:
    return is_one_element(result, tuple(indices))


_TESTS: dict[str, Test] = {
    **dict.fromkeys(("select", "select_copy", "unbind", "unbind_copy", "take"), _takes_one),
    **dict.fromkeys(("index_put", "index_put_"), _assigns_one),
    **dict.fromkeys(("put", "put_"), _puts_one),
    "select_scatter": _replaces_one,
}


@contextmanager
def watched() -> Iterator[None]:
    """Plain loops over hooks that are made once, since a training step pays for each guard."""
    functions, attributes = _hooks()
    try:
        for function in functions:
            function.__enter__()
        for owner, name, hook, _ in attributes:
            setattr(owner, name, hook)
        yield
    finally:
        for function in functions:
            function.__exit__()
        for owner, name, _, own in attributes:
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


@functools.cache
def _hooks() -> tuple[list[Interception], list[tuple[Any, str, Function, Function | None]]]:
    """For the three ways to call an operation: `torch.f`, `x.f` and `torch.ops.aten.f`."""
    unstack = functools.partial(_hook, "unstack", _takes_one, report_element)
    functions, attributes = [Interception(array_api_compat.torch.unstack, unstack)], []

    def replace(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        hook: Function = functools.wraps(original)(wrap(original))
        if builtin := _find_builtin(original):  # so that TorchScript still knows it
            _register_builtin(hook, builtin)
        attributes.append((owner, name, hook, vars(owner).get(name)))

    for name, test in _TESTS.items():
        wrap = functools.partial(_hook, name, test, report_element)
        if name in vars(torch):
            functions.append(Interception(getattr(torch, name), wrap))
        if hasattr(torch.Tensor, name):
            replace(torch.Tensor, name, wrap)
        packet = getattr(torch.ops.aten, name)
        for operator in (packet, *(getattr(packet, overload) for overload in packet.overloads())):
            replace(operator, "_op", functools.partial(_hook, name, test, _report_operator))
    return functions, attributes


def _hook(name: str, test: Test, report: Callable[[str], None], original: Function) -> Function:
    @untraced
    def hook(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if (
            not torch.compiler.is_compiling()
            and isinstance(first, torch.Tensor)
            and test(first, *args, **kwargs)
            and holds_elements(first)
        ):
            report(f"{name}()")
        return result

    return hook


def _report_operator(operation: str) -> None:
    """A traced graph and a `__torch_dispatch__` replay operators, torch's own among them."""
    caller: Any = sys._getframe(2)
    while (module := caller.f_globals.get("__name__")) == "torch._ops" and caller.f_back:
        caller = caller.f_back
    code = caller.f_code
    if module is None or code.co_name == "__torch_dispatch__":
        return
    if site := site_among([(module, code.co_filename, caller.f_lineno)]):
        record("scalar_index", operation, site=site, phase=current_phase())
