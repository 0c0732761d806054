"""Copies of modules, and of whatever else leads to a tensor, around other tensors."""

import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from gradharness.backends.torch.arrays import oddity
from gradharness.core.results import Remark
from gradharness.core.trees import Array, attributes
from gradharness.hooking.recorder import report_rule

# Such a hook is often an optimiser's step, which would change the user's own parameters.
_NOT_RUN = Remark(
    "structure",
    "note",
    "hooks from register_post_accumulate_grad_hook were not run; guard runs them",
)
_trainable: ContextVar[Collection[int]] = ContextVar("trainable", default=())


@contextmanager
def trainable(stand_ins: Sequence[Array]) -> Iterator[None]:
    """A parameter keeps `requires_grad` even in a plain call, since code picks parameters by it."""
    token = _trainable.set({id(tensor) for tensor in stand_ins})
    try:
        yield
    finally:
        _trainable.reset(token)


def has_hooks(tensor: Array) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _leads_to(new: Array, old: Array) -> bool:
    """As after `to_device`: the gradient goes on to the old tensor, and meets its hooks there."""
    if new is old or new.grad_fn is None or not old.requires_grad:
        return new is old
    target = get_gradient_edge(old).node
    return any(node is target for node, _ in new.grad_fn.next_functions)


class Twins:
    """Copies whatever leads to a module or a replaced tensor, and shares everything else.

    A deep copy would be slow, and would leave closures pointing at the user's own parameters.
    """

    def __init__(
        self, originals: Sequence[Array], stand_ins: Sequence[Array], helpers: Collection[int] = ()
    ) -> None:
        """`helpers` are the ids of the plain objects that lead to either."""
        self._helpers = helpers
        self._pairs = list(zip(originals, stand_ins, strict=True))
        self._made: dict[int, Any] = {id(old): new for old, new in self._pairs}

    def copy_classes_and_attributes(self) -> None:
        """Code tells a `Parameter` from a tensor, and libraries keep their flags on either."""
        for old, new in self._pairs:
            if new is old:
                continue
            if type(new) is torch.Tensor and type(old) is not torch.Tensor and not oddity(old):
                new.__class__ = type(old)
            vars(new).update(self.of(vars(old)))
            if id(new) in _trainable.get() and isinstance(old, torch.nn.Parameter):
                new.requires_grad_()

    def copy_hooks(self) -> None:
        """What a tensor's hooks do is part of its gradient."""
        for old, new in self._pairs:
            if not has_hooks(old) or not new.requires_grad or _leads_to(new, old):
                continue
            if old._post_accumulate_grad_hooks:
                report_rule(_NOT_RUN)
            new.register_hook(lambda _: None).remove()  # This makes the table that autograd reads.
            # Under the same keys, so that a tensor that is met twice gets each hook once.
            new._backward_hooks.update(self.of(old._backward_hooks or {}))

    def of(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict, list, set) and not value:
            return kind()  # Most of a module is empty tables of hooks.
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, torch.jit.ScriptModule):
            return self._script_module(value)
        if isinstance(value, torch.nn.Module):
            twin = self._made[id(value)] = object.__new__(kind)
            vars(twin).update({name: self.of(item) for name, item in vars(value).items()})
            return twin
        if kind in (dict, OrderedDict):
            twin = self._made[id(value)] = kind()
            twin.update({key: self.of(item) for key, item in value.items()})
            return twin
        if kind is list:
            twin = self._made[id(value)] = []
            twin.extend(map(self.of, value))
            return twin
        if kind in (tuple, set):
            return kind(map(self.of, value))
        if kind is types.MethodType:
            return types.MethodType(value.__func__, self.of(value.__self__))
        if kind is functools.partial:
            return kind(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if kind is types.FunctionType and value.__closure__:
            return self._closure(value)
        return self._helper(value) if id(value) in self._helpers else value

    def _helper(self, helper: Any) -> Any:
        if isinstance(helper, tuple):
            return tuple.__new__(type(helper), map(self.of, helper))
        twin = self._made[id(helper)] = copy.copy(helper)
        for name, item in attributes(helper).items():
            object.__setattr__(twin, name, self.of(item))
        if isinstance(helper, dict | list):
            for key, item in helper.items() if isinstance(helper, dict) else enumerate(helper):
                twin[key] = self.of(item)
        return twin

    def _closure(self, function: Any) -> Any:
        cells = tuple(types.CellType() for _ in function.__closure__)
        twin = self._made[id(function)] = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        for cell, old in zip(cells, function.__closure__, strict=True):
            if old != types.CellType():  # An empty cell stays empty.
                cell.cell_contents = self.of(old.cell_contents)
        return twin

    def _script_module(self, module: Any) -> Any:
        """Its tensors live in C++, where only a deep copy separates them."""
        twin = self._made[id(module)] = copy.deepcopy(module)
        for ours, theirs in zip(twin.modules(), module.modules(), strict=True):
            for name, tensor in [*theirs._parameters.items(), *theirs._buffers.items()]:
                ours._c.setattr(name, self.of(tensor))
        return twin
