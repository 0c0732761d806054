"""Hooks that report reads and copies: in front of kernels, and on `Tensor`'s conversions.

The kernels see every copy. The conversions name it as the user wrote it, and count it once.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from traceback import walk_stack
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.hooks.origins import current_phase, origin_of, responsible
from gradharness.backends.torch.hooks.transfers import (
    RULES,
    SILENT_ON_CUDA,
    SPARSE_RULES,
    Rule,
    Transfer,
)
from gradharness.backends.torch.overriding import override
from gradharness.backends.torch.sim import lazy
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import listeners, quiet, record, record_wait

CONVERSIONS = {
    "item": "item()",
    "tolist": "tolist()",
    "__bool__": "bool()",
    "__complex__": "complex()",
    "__float__": "float()",
    "__int__": "int()",
    "__index__": "use as a Python integer",
    "__contains__": "the operator `in`",
    "__format__": "formatting",
    "__repr__": "printing",
}


class _ThreadState(threading.local):
    conversion: str | None = None  # the name of the outermost one that is running
    conversion_reported = False
    last_in_formula: object = None


_thread = _ThreadState()


def patches() -> Iterator[AbstractContextManager[None]]:
    for name, label in CONVERSIONS.items():
        yield patched(torch.Tensor, name, functools.partial(_converting, label))
    yield patched(torch.TypedStorage, "__reduce__", functools.partial(_converting, "pickling"))
    yield patched(lazy.Kernel, "hooks", lambda _: _kernel_hooks())


def _converting(label: str, method: Function) -> Function:
    @functools.wraps(method)
    @_private.untraced
    def convert(*args: Any, **kwargs: Any) -> Any:
        if _thread.conversion:
            return method(*args, **kwargs)
        _thread.conversion, _thread.conversion_reported = label, False
        try:
            return method(*args, **kwargs)
        finally:
            _thread.conversion = None

    return convert


@functools.cache
def _kernel_hooks() -> dict[str, Function]:
    """Return, by operator, a function that takes the kernel and then its arguments."""
    hooks: dict[str, Function] = {name: functools.partial(_run, RULES[name]) for name in RULES}
    hooks["_is_any_true"] = _excusing_nan_check
    for name in hooks:
        _private.operator(name)  # This raises for a renamed one, whose hook would never be called.
    return hooks


@contextmanager
def overriding(key: str) -> Iterator[None]:
    """Put the hooks in front of the real kernels for a dispatch key, such as "CUDA"."""
    library = _private.dispatch_library("IMPL", "aten", "")
    try:
        for name, hook in _overridable().items():
            override(library, name, key, hook)
        for name, rule in SPARSE_RULES.items():
            override(library, f"aten::{name}", f"Sparse{key}", functools.partial(_run, rule))
        yield
    finally:
        library.reset()


@functools.cache
def _overridable() -> dict[str, Function]:
    """Leave out the composite operators: they are made of others, with hooks of their own."""
    hooks = {f"aten::{name}": hook for name, hook in _kernel_hooks().items()}
    return {
        name: hook
        for name, hook in hooks.items()
        if not _private.has_kernel_for(name, "CompositeImplicitAutograd")
    }


def _excusing_nan_check(kernel: Callable[[Any], Any], flags: Any) -> Any:
    """Anomaly mode reads `isnan(gradient)._is_any_true()` after each node: hand it a host copy."""
    result = kernel(flags)
    if not (current_phase() and torch.is_anomaly_check_nan_enabled()):
        return result
    with quiet():
        return result.cpu()


def _run(rule: Rule, kernel: Function, /, *args: Any, **kwargs: Any) -> Any:
    transfers = list(rule(*args, **kwargs))
    if not transfers:
        return kernel(*args, **kwargs)
    with quiet():
        result = kernel(*args, **kwargs)
    for transfer in transfers:
        _report(transfer)
    return result


def _report(transfer: Transfer) -> None:
    """Record one event for each of the user's operations, however many copies it makes."""
    # What the compiler reads while it compiles is not part of the user's code.
    if not listeners() or _private.compile_context():
        return
    check, operation, note = transfer
    if check == "sync":
        record_wait(operation, responsible()[0], current_phase())
        return
    if _thread.conversion:
        if _thread.conversion_reported:
            return
        check, operation, _thread.conversion_reported = "host_read", _thread.conversion, True
    site, formula = responsible()
    if formula is not None:
        if {formula.name(), origin_of(formula).formula} & SILENT_ON_CUDA:
            return
        note = note or formula.name().startswith("Linalg")
        this = _private.current_graph_task(), _private.sequence_number_of(formula)(), check, note
        if this == _thread.last_in_formula:
            return
        _thread.last_in_formula = this
        operation = f"{operation} in {formula.name()}"
    elif check == "host_read" and _calling_module() == torch.nn.RNNBase.__module__:
        operation, note = "seeding cuDNN's dropout", True
    record(check, operation, note=note, site=site, phase=current_phase())


def _calling_module() -> str | None:
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    return next((name for name in names if not name.startswith("gradharness.")), None)
