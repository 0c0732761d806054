"""The tensors that f is given when it is differentiated."""

import re
from collections.abc import Hashable
from typing import Self

import torch
from torch.autograd.graph import get_gradient_edge

from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.backends.torch.settings import saved_random_state
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Array
from gradharness.hooking.recorder import listeners

NEEDS_A_LEAF = re.compile(
    "only change requires_grad flags of leaf variables"
    "|can't optimize a non-leaf Tensor"
    r"|\(graph leaves\) support the deepcopy protocol"
)


class Arguments:
    """Over the memory of the primals, and tracked by autograd."""

    def __init__(self, primals: Arrays, *, as_leaves: bool) -> None:
        self._primals = primals
        self._leaves = [_alias(primal).requires_grad_() for primal in primals]
        self._tensors = self._leaves if as_leaves else [_alias(leaf) for leaf in self._leaves]
        self._descriptions = [_description(tensor) for tensor in self._tensors]
        self.edges = tuple(get_gradient_edge(tensor) for tensor in self._tensors)

    @classmethod
    def given_to(cls, f: FlatFunction, primals: Arrays) -> tuple[Self, Arrays]:
        """Run f, and give its arguments and its outputs.

        They are no leaves, since autograd would refuse a write to one and a write is to be
        reported. If f insists on leaves, it starts again.
        """
        rewind = saved_random_state()
        recorded = [(recorder.events, len(recorder.events)) for recorder in listeners()]
        try:
            arguments = cls(primals, as_leaves=False)
            return arguments, f(list(arguments._tensors))
        except (RuntimeError, ValueError) as error:
            if not NEEDS_A_LEAF.search(str(error)):
                raise
        rewind()
        for events, count in recorded:
            del events[count:]
        arguments = cls(primals, as_leaves=True)
        return arguments, f(list(arguments._tensors))

    def write_back(self) -> None:
        """`x.t_()` and `x.data = y` change a tensor and not its memory. Let the caller see that."""
        for primal, tensor, was in zip(
            self._primals, self._tensors, self._descriptions, strict=True
        ):
            if not primal.requires_grad and _description(tensor) != was:
                primal.data = tensor.data

    def clear_grads(self) -> None:
        for leaf in self._leaves:
            if leaf.is_leaf:
                leaf.grad = None

    def refuse_grads(self) -> None:
        """A gradient that takes this way round is lost whenever the engine leaves the rule out."""
        if any(leaf.is_leaf and leaf.grad is not None for leaf in self._leaves):
            raise Unsupported(
                "a backward rule adds to `.grad` by a backward pass of its own, as a reentrant "
                "checkpoint does: have it return those gradients, from `torch.autograd.grad`, or "
                "differentiate only the tensors that are passed to its `apply`"
            )


def _alias(tensor: Array) -> Array:
    """The same memory, in a tensor that autograd does not track as a view."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def _description(tensor: Array) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
