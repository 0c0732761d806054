"""Hooks on `Tensor`'s methods, for what no kernel can tell: what the user wrote."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradharness.backends.torch import sim
from gradharness.backends.torch.hooks.elements import holds_elements, is_one_element
from gradharness.backends.torch.hooks.events import Conversion, report_element, thread
from gradharness.backends.torch.untraced import untraced
from gradharness.core.trees import Array
from gradharness.hooking.cpython import clear_sequence_slots
from gradharness.hooking.patching import patched

Method = Callable[..., Any]

_CONVERSIONS = {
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


@contextmanager
def watched() -> Iterator[None]:
    hooks: dict[str, Callable[[Method], Method]] = {
        "__getitem__": _reading,
        "__setitem__": _writing,
        "__iter__": _iterating,
        **{name: functools.partial(_converting, label) for name, label in _CONVERSIONS.items()},
    }
    with ExitStack() as stack:
        # If tensors passed for sequences, `torch.tensor([x.sum()])` would ask for their length.
        stack.callback(clear_sequence_slots, torch.Tensor)
        for name, hook in hooks.items():
            stack.enter_context(patched(torch.Tensor, name, hook))
        pickling = functools.partial(_converting, "pickling")
        stack.enter_context(patched(torch.storage.TypedStorage, "__reduce__", pickling))
        clear_sequence_slots(torch.Tensor)
        yield


def _converting(label: str, method: Method) -> Method:
    @functools.wraps(method)
    @untraced
    def convert(tensor: Array, *args: Any, **kwargs: Any) -> Any:
        outer = thread.conversion
        thread.conversion = outer or Conversion(label)
        try:
            return method(tensor, *args, **kwargs)
        finally:
            thread.conversion = outer

    return convert


def _reading(method: Method) -> Method:
    @functools.wraps(method)
    @untraced
    def getitem(tensor: Array, index: Any) -> Array:
        result = method(tensor, index)
        if is_one_element(tensor, index):
            report_element("indexing")
        return result

    return getitem


def _writing(method: Method) -> Method:
    @functools.wraps(method)
    @untraced
    def setitem(tensor: Array, index: Any, value: Any) -> None:
        if tensor.device == sim.DEVICE and isinstance(value, int | float | complex):
            # As torch does for CUDA alone, where it spares `x[mask] = 0` a read.
            value = torch.scalar_tensor(value, dtype=tensor.dtype, device="cpu")
        method(tensor, index, value)
        if is_one_element(tensor, index):
            report_element("assignment by index")

    return setitem


def _iterating(method: Method) -> Method:
    def reported(element: Array) -> Array:
        report_element("iteration")
        return element

    @functools.wraps(method)
    @untraced
    def iterate(tensor: Array) -> Any:
        items = method(tensor)
        return map(reported, items) if tensor.ndim == 1 and holds_elements(tensor) else items

    return iterate
