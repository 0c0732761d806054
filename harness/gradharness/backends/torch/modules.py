"""`nn.Module` as a container: its parameters and buffers."""

import functools
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from gradharness.backends.torch.twins import Twins, has_hooks
from gradharness.core.trees import Array, Node, open_node

_HELPERS_DEPTH = 4  # Beyond that lie trainers, loggers and data sets.
_TORCHS_OWN = {"_parameters", "_buffers", "_modules"}


class TorchDialect:
    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def open(self, value: object) -> Node | None:
        return _open_module(value) if isinstance(value, torch.nn.Module) else None

    def is_dressed(self, array: Array) -> bool:
        return type(array) is not torch.Tensor or bool(vars(array)) or has_hooks(array)

    def dress(self, originals: Sequence[Array], stand_ins: Sequence[Array], *, hooks: bool) -> None:
        twins = Twins(originals, stand_ins)
        twins.copy_classes_and_attributes()
        if hooks:
            twins.copy_hooks()


def _open_module(module: Any) -> Node:
    # A tied weight is listed once, under its first name.
    parameters, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    tensors: dict[Hashable, Array] = parameters | buffers
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} of a lazy module has no shape yet: call the module once")

    helpers = functools.cache(lambda: _helpers(module))

    def rebuild(new: Sequence[Array]) -> Any:
        # By name, since a reset that goes through a registry rebinds the original's buffers.
        current = tensors | dict(module.named_buffers()) if buffers else tensors
        twins = Twins([current[name] for name in tensors], new, helpers())
        twins.copy_classes_and_attributes()
        twins.copy_hooks()
        return twins.of(module)

    return Node(tensors, rebuild, state=buffers.keys(), is_module=True)


def _helpers(module: Any) -> dict[int, object]:
    """The objects, by id, through which the module reaches a part of itself, as a penalty does."""
    parts = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
    found: dict[int, object] = {}

    def leads_to_a_part(value: Any, depth: int) -> bool:
        if id(value) in parts or id(value) in found:
            return True
        # Every child is visited, since each may be a helper itself.
        if depth and sum(leads_to_a_part(child, depth - 1) for child in _children(value)):
            found[id(value)] = value
        return id(value) in found

    for part in module.modules():
        for name in vars(part).keys() - _TORCHS_OWN:
            leads_to_a_part(vars(part)[name], _HELPERS_DEPTH)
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
    node = open_node(value, TorchDialect())
    return node.children.values() if node else ()
