"""Hooks that report access to single elements: by index, by iteration and through functions."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import array_api_compat.torch
import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.hooks.origins import current_phase
from gradharness.backends.torch.sim.memory import LAZY
from gradharness.core.source_lines import site_among
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function, Interception, clear_sequence_slots
from gradharness.hooking.patching import patched, required
from gradharness.hooking.recorder import record, report_element_on_host
from gradharness.hooking.scalar_index import is_integer, selects_one_element

Report: TypeAlias = Callable[[str], None]

# By function, whether a call touched one element. Each test takes the result, then the arguments.
_TESTS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(
        ("select", "select_copy", "unbind", "unbind_copy", "unstack", "take"),
        lambda result, /, *_, **__: result.ndim == 0,
    ),
    **dict.fromkeys(
        ("index_put", "index_put_"),
        lambda result, _=None, /, indices=(), *__, **___: _is_one_element(result, tuple(indices)),
    ),
    **dict.fromkeys(
        ("put", "put_"), lambda result, _=None, /, index=None, *__, **___: is_integer(index)
    ),
    "select_scatter": lambda result, /, *_, **__: result.ndim == 1,
}


def patches() -> Iterator[AbstractContextManager[None]]:
    yield _indexing()
    yield patched(torch.Tensor, "__iter__", _iterating)
    yield _interception("unstack", required(array_api_compat.torch, "unstack"))
    # There are three ways to call an operation: `torch.f`, `x.f` and `torch.ops.aten.f`.
    for name in _TESTS.keys() - {"unstack"}:
        if name != "put_":
            yield _interception(name, required(torch, name))
        if not name.endswith("_copy"):
            yield patched(torch.Tensor, name, functools.partial(_replacement, name, _report))
        wrap = functools.partial(_replacement, name, _report_operator)
        for operator in operators(name):
            yield patched(operator, _private.OPERATOR_CALLABLE, wrap)


@functools.cache
def operators(name: str) -> list[Any]:
    """Return `torch.ops.aten.<name>` and each of its overloads."""
    packet = required(torch.ops.aten, name)
    return [packet, *(getattr(packet, overload) for overload in packet.overloads())]


@contextmanager
def _indexing() -> Iterator[None]:
    # If tensors passed for sequences, `torch.tensor([x.sum()])` would ask for their length.
    try:
        with (
            patched(torch.Tensor, "__getitem__", _reading),
            patched(torch.Tensor, "__setitem__", _writing),
        ):
            clear_sequence_slots(torch.Tensor)
            yield
    finally:
        clear_sequence_slots(torch.Tensor)


def _reading(method: Function) -> Function:
    @functools.wraps(method)
    @_private.untraced
    def getitem(tensor: Array, index: Any) -> Array:
        result = method(tensor, index)
        if _is_one_element(tensor, index):
            _report("indexing")
        elif _is_number_on_host(tensor, index):
            report_element_on_host()
        return result

    return getitem


def _writing(method: Function) -> Function:
    @functools.wraps(method)
    @_private.untraced
    def setitem(tensor: Array, index: Any, value: Any) -> None:
        if tensor.device == LAZY and isinstance(value, int | float | complex):
            # torch does this only for CUDA, where it saves `x[mask] = 0` a read.
            value = torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")
        method(tensor, index, value)
        if _is_one_element(tensor, index):
            _report("assignment by index")
        elif _is_number_on_host(tensor, index):
            report_element_on_host()

    return setitem


def _iterating(method: Function) -> Function:
    def reported(element: Array) -> Array:
        _report("iteration")
        return element

    @functools.wraps(method)
    @_private.untraced
    def iterate(tensor: Array) -> Any:
        items = method(tensor)
        return map(reported, items) if tensor.ndim == 1 and _holds_elements(tensor) else items

    return iterate


@functools.cache  # These hooks are made once, since a training step may enter a guard every time.
def _interception(name: str, function: Function) -> Interception:
    return Interception(function, functools.partial(_hook, name, _report))


class _HashedAsWrapped(functools.partial[Any]):
    """An operator takes its hash from its callable, and is the key of many tables."""

    __wrapped__: Function

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


@functools.cache
def _replacement(name: str, report: Report, original: Function) -> Function:
    hook = _hook(name, report, original)
    hook = functools.wraps(original)(_HashedAsWrapped(hook) if report is _report_operator else hook)
    if builtin := _private.find_builtin(original):  # so that TorchScript still knows it
        _private.register_builtin(hook, builtin)
    return hook


def _hook(name: str, report: Report, original: Function) -> Function:
    @_private.untraced
    def hook(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if (
            not torch.compiler.is_compiling()
            and isinstance(first, torch.Tensor)
            and _TESTS[name](first, *args, **kwargs)
            and _holds_elements(first)
        ):
            report(f"{name}()")
        return result

    return hook


def _holds_elements(tensor: Array) -> bool:
    """Return whether a 0-d part of this tensor is a single element on the device."""
    while _private.is_transform_wrapper(tensor):
        if _private.is_batched(tensor):
            return False  # Under vmap it is a whole column.
        tensor = _private.unwrapped(tensor)
    return not (tensor.is_cpu or tensor.is_meta or isinstance(tensor, _private.FakeTensor))


def _is_one_element(tensor: Array, index: Any) -> bool:
    return selects_one_element(index, tensor.ndim) and _holds_elements(tensor)


def _is_number_on_host(tensor: Array, index: Any) -> bool:
    """Integers are left out: sizes and lengths belong on the host."""
    return tensor.is_cpu and tensor.is_floating_point() and selects_one_element(index, tensor.ndim)


def _report(operation: str) -> None:
    # No site is given: `record` exempts a framework's own indexing only when it finds the line.
    record("scalar_index", operation, phase=current_phase())


def _report_operator(operation: str) -> None:
    """Report only direct calls: traced graphs and `__torch_dispatch__` replay torch's own too."""
    caller: Any = sys._getframe(2)
    while (module := caller.f_globals.get("__name__")) == _private.OPS_MODULE and caller.f_back:
        caller = caller.f_back
    code = caller.f_code
    if module is None or code.co_name == "__torch_dispatch__":
        return
    if site := site_among([(module, code.co_filename, caller.f_lineno)]):
        record("scalar_index", operation, site=site, phase=current_phase())
