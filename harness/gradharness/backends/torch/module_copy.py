"""`nn.Module` as a container of tensors, and copies of modules that hold other tensors."""

import copy
import functools
import types
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from gradharness.backends.protocol import Arrays
from gradharness.backends.torch import _private
from gradharness.backends.torch.arrays import unsupported_reason
from gradharness.core.results import Remark
from gradharness.core.trees import Array, Node, attributes, flatten, open_node
from gradharness.hooking.recorder import quiet, report_rule

_ATOMS, _TABLES = {bool, int, float, str, type(None)}, {dict, OrderedDict, list, set}
_HELPERS_DEPTH = 4  # A deeper search would reach trainers, loggers and data sets.
# Such a hook is often an optimiser's step, which would change the user's own parameters.
_NOT_RUN = Remark(
    "structure",
    "note",
    "hooks from register_post_accumulate_grad_hook were not run; guard runs them",
)
_trainable: ContextVar[Collection[int]] = ContextVar("trainable", default=())


class TorchTreeAdapter:
    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def open(self, value: object) -> Node | None:
        return _open_module(value) if isinstance(value, torch.nn.Module) else None

    def has_tensor_metadata(self, array: Array) -> bool:
        return type(array) is not torch.Tensor or bool(vars(array)) or _has_hooks(array)

    def copy_tensor_metadata(self, old: Arrays, new: Arrays, *, hooks: bool) -> None:
        _Copier(old, new).copy_metadata(hooks=hooks)


def _open_module(module: Any) -> Node:
    # A tied weight is listed once, under its first name.
    parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    buffers |= _other_state(module, [*parameters.values(), *buffers.values()])
    tensors: dict[Hashable, Array] = parameters | buffers
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} of a lazy module has no shape yet: call the module once")

    helpers = functools.cache(lambda: _helpers(module, tensors.values()))

    def rebuild(new: Arrays) -> Any:
        # By name, since a reset through a global registry rebinds the original's buffers.
        current = tensors | dict(module.named_buffers()) if buffers else tensors
        copier = _Copier([current[name] for name in tensors], new, helpers())
        copier.copy_metadata(hooks=True)
        return copier.copy(module)

    return Node(tensors, rebuild, state=buffers.keys(), is_module=True)


def _other_state(module: Any, known: Arrays) -> dict[str, Array]:
    """Return the further tensors that `to` moves, where a module has an `_apply` of its own."""

    def attributes_of(root: Any) -> Iterator[tuple[str, Array]]:
        for path, part in root.named_modules():
            if not getattr(_private.apply_of(part), "__module__", "torch.").startswith("torch."):
                own = {k: v for k, v in vars(part).items() if k not in _private.MODULE_TABLES}
                flat = flatten(own, TorchTreeAdapter(), path)
                yield from zip(flat.paths, flat.arrays, strict=True)

    ids = set(map(id, known))
    if not (further := {name: x for name, x in attributes_of(module) if id(x) not in ids}):
        return {}
    with suppress(Exception), quiet():  # The user's code may not take the device `meta`.
        empty = {id(x): torch.nn.Parameter(x.detach().to("meta"), False) for x in known}
        moved = dict(attributes_of(copy.deepcopy(module, empty).to("meta")))
        names = {id(x): name for name, x in further.items() if moved.get(name, x).is_meta}
        return {name: further[name] for name in names.values()}
    return {}


def _helpers(module: Any, tensors: Iterable[Array]) -> dict[int, object]:
    """Return, by id, the plain objects through which the module refers to a part of itself."""
    parts = {id(part) for part in (*module.modules(), *module.buffers(), *tensors)}
    found: dict[int, object] = {}

    def refers_to_a_part(value: Any, depth: int) -> bool:
        if id(value) in parts or id(value) in found:
            return True
        # Every child is visited, since each may be a helper itself.
        if depth and sum(refers_to_a_part(child, depth - 1) for child in _children(value)):
            found[id(value)] = value
        return id(value) in found

    for part in module.modules():
        for name in vars(part).keys() - _private.MODULE_TABLES:
            refers_to_a_part(vars(part)[name], _HELPERS_DEPTH)
    return found


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        return [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    # An object with a finaliser owns something that its copy would release.
    if isinstance(value, torch.Tensor | torch.nn.Module) or hasattr(type(value), "__del__"):
        return ()
    node = open_node(value, TorchTreeAdapter())
    return node.children.values() if node else ()


@contextmanager
def trainable(replacements: Arrays) -> Iterator[None]:
    """Keep `requires_grad` on these parameters in a plain call, since code selects them by it."""
    token = _trainable.set({id(tensor) for tensor in replacements})
    try:
        yield
    finally:
        _trainable.reset(token)


def _has_hooks(tensor: Array) -> bool:
    return bool(_private.hooks_of(tensor) or _private.post_accumulate_hooks_of(tensor))


def _flows_to(new: Array, old: Array) -> bool:
    """Return whether the gradient flows on to `old` and runs its hooks, as after `to_device`."""
    if new is old or new.grad_fn is None or not old.requires_grad:
        return new is old
    target = get_gradient_edge(old).node
    return any(node is target for node, _ in new.grad_fn.next_functions)


class _Copier:
    """Copies whatever refers to a module or a replaced tensor, and shares everything else.

    A deep copy would be slow, and would leave closures pointing at the user's own parameters.
    """

    def __init__(self, old: Arrays, new: Arrays, helpers: Collection[int] = ()) -> None:
        """`helpers` are the ids of the plain objects that refer to either."""
        self._helpers = helpers
        self._pairs = list(zip(old, new, strict=True))
        self._copies: dict[int, Any] = {id(old): new for old, new in self._pairs}

    def copy_metadata(self, *, hooks: bool) -> None:
        """Give each new tensor the class, the attributes and perhaps the hooks of the old one.

        Code tests for `Parameter` and keeps flags on tensors, and hooks are part of the gradient.
        """
        for old, new in self._pairs:
            if new is old:
                continue
            if (
                type(new) is torch.Tensor
                and type(old) is not torch.Tensor
                and not unsupported_reason(old)
            ):
                new.__class__ = type(old)
            vars(new).update(self.copy(vars(old)))
            if id(new) in _trainable.get() and isinstance(old, torch.nn.Parameter):
                new.requires_grad_()
        for old, new in self._pairs if hooks else ():
            if not _has_hooks(old) or not new.requires_grad or _flows_to(new, old):
                continue
            if _private.post_accumulate_hooks_of(old):
                report_rule(_NOT_RUN)
            new.register_hook(lambda _: None).remove()  # This makes the table that autograd reads.
            # Under the same keys, so that a tensor that is met twice gets each hook once.
            _private.hooks_of(new).update(self.copy(_private.hooks_of(old) or {}))

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in _TABLES and not value:
            return kind()
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, torch.jit.ScriptModule):
            return self._script_module(value)
        if isinstance(value, torch.nn.Module):
            duplicate = self._copies[id(value)] = object.__new__(kind)
            vars(duplicate).update(vars(value))
            for name, item in vars(value).items():
                if (table := type(item)) not in _ATOMS:
                    is_empty = table in _TABLES and not item  # as most tables of hooks are
                    vars(duplicate)[name] = table() if is_empty else self.copy(item)
            return duplicate
        if kind in (dict, OrderedDict, list):
            return self._with_copied_items(value)
        if kind in (tuple, set):
            return kind(map(self.copy, value))
        if kind is types.MethodType:
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if kind is functools.partial:
            return kind(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if kind is types.FunctionType and value.__closure__:
            return self._closure(value)
        return self._helper(value) if id(value) in self._helpers else value

    def _helper(self, helper: Any) -> Any:
        if isinstance(helper, tuple):
            return tuple.__new__(type(helper), map(self.copy, helper))
        duplicate = self._with_copied_items(helper)
        for name, item in attributes(helper).items():
            object.__setattr__(duplicate, name, self.copy(item))
        return duplicate

    def _with_copied_items(self, value: Any) -> Any:
        duplicate = self._copies[id(value)] = copy.copy(value)
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                duplicate[key] = self.copy(item)
        return duplicate

    def _closure(self, function: Any) -> Any:
        cells = tuple(types.CellType() for _ in function.__closure__)
        duplicate = self._copies[id(function)] = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        duplicate.__kwdefaults__ = function.__kwdefaults__
        vars(duplicate).update(vars(function))
        for cell, old in zip(cells, function.__closure__, strict=True):
            if old != types.CellType():  # An empty cell stays empty.
                cell.cell_contents = self.copy(old.cell_contents)
        return duplicate

    def _script_module(self, module: Any) -> Any:
        """Copy a TorchScript module. Its tensors live in C++, so only a deep copy will do."""
        duplicate = self._copies[id(module)] = copy.deepcopy(module)
        for new, old in zip(duplicate.modules(), module.modules(), strict=True):
            tables = _private.parameters_of(old), _private.buffers_of(old)
            for name, tensor in (item for table in tables for item in table.items()):
                _private.cpp_module_of(new).setattr(name, self.copy(tensor))
        return duplicate
