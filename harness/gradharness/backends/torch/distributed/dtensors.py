"""DTensors that f returns, or makes of its arguments. Nothing here imports them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from gradharness.backends.torch.distributed import _private
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Array, Node
from gradharness.hooking.cpython import Interception

_DTENSOR = "torch.distributed.tensor"


def is_dtensor(tensor: Array) -> bool:
    return _DTENSOR in sys.modules and isinstance(tensor, sys.modules[_DTENSOR].DTensor)


def gathered(tensor: Array) -> Array:
    """Return the whole of a DTensor on every rank, differentiably. Others stay as they are."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def plain(tensor: Array) -> Array:
    """Return the values with no graph, once any functional collective has delivered them."""
    functional = sys.modules.get(_private.FUNCTIONAL_COLLECTIVES)
    if functional and isinstance(tensor, functional.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    return tensor.data


class StandIns(dict[Node, Any]):
    """The new leaves that get the gradients of one rank's arguments.

    `distribute_tensor` detaches its tensor, and `parallelize_module` and `fully_shard` replace a
    module's parameters. As a mapping, this is told of each module before f gets it.
    """

    def __init__(self) -> None:
        self._slots: list[tuple[Array, Any, str]] = []
        self.distributed: list[tuple[Array, Array]] = []
        self.wrappers: list[Any] = []  # kept alive: DDP reduces nothing once it is collected

    def __setitem__(self, node: Node, module: Any) -> None:
        super().__setitem__(node, module)
        for part in getattr(module, "modules", tuple)():
            own = part.named_parameters(recurse=False, remove_duplicate=False)
            self._slots += [(parameter, part, name) for name, parameter in own]

    @contextmanager
    def noting(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def of(self, path: str, argument: Array) -> Sequence[Array]:
        """Return the leaves whose gradients add up to the argument's, itself included."""
        leaves = [argument, *(new for old, new in self.distributed if old is argument)]
        for old, owner, name in self._slots:
            new = dict(owner.named_parameters(recurse=False, remove_duplicate=False)).get(name)
            if old is argument and new is not None and new.is_leaf:
                leaves.append(new)
        if any(leaf.shape != argument.shape for leaf in leaves):
            raise Unsupported(
                f"f replaces {path} by a plain parameter of another shape: leave it in place, and "
                "state in `placements` how it is sharded"
            )
        return list({id(leaf): leaf for leaf in leaves}.values())


_current: ContextVar[StandIns | None] = ContextVar("stand_ins", default=None)


@contextmanager
def watching_for_stand_ins() -> Iterator[None]:
    dtensor = sys.modules.get(_DTENSOR)
    with (
        Interception(dtensor.distribute_tensor, _noting) if dtensor else nullcontext(),
        torch.nn.modules.module.register_module_module_registration_hook(_keep_wrapper),
    ):
        yield


def _noting(distribute: Callable[..., Array]) -> Callable[..., Array]:
    def run(tensor: Array, *args: Any, **kwargs: Any) -> Array:
        result = distribute(tensor, *args, **kwargs)
        if (stand_ins := _current.get()) is not None:
            stand_ins.distributed.append((tensor, result))
        return result

    return run


def _keep_wrapper(parent: Any, *_: object) -> None:
    if (stand_ins := _current.get()) is not None:
        stand_ins.wrappers.append(parent)
