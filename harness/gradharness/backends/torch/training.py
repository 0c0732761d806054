"""Backward passes that add to `.grad`, as those of a training loop do."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from gradharness.backends.protocol import Arrays, Cotangents
from gradharness.backends.torch import _private
from gradharness.backends.torch.hooks import origins
from gradharness.backends.torch.hooks.rules import nodes_behind
from gradharness.backends.training import Mode
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import patched


class Parameters:
    def __init__(self, tensors: Arrays) -> None:
        self._tensors = [tensor.requires_grad_() for tensor in tensors]

    def backpropagate(self, outputs: Arrays, cotangents: Cotangents) -> None:
        if used := used_outputs(outputs, cotangents):
            accumulate(used, self._tensors)

    def gradients(self) -> Cotangents:
        return [tensor.grad for tensor in self._tensors]

    def clear_gradients(self) -> None:
        for tensor in self._tensors:
            tensor.grad = None

    def update(self, values: Arrays) -> None:
        with torch.no_grad():
            for tensor, value in zip(self._tensors, values, strict=True):
                tensor.copy_(value)


def used_outputs(outputs: Arrays, cotangents: Cotangents) -> list[tuple[Any, Any]]:
    """Return the (output, cotangent) pairs from which a backward pass starts."""
    pairs = zip(outputs, cotangents, strict=True)
    return [(y, g) for y, g in pairs if g is not None and y.requires_grad]


def accumulate(used: list[tuple[Any, Any]], ours: Arrays) -> None:
    """Backpropagate (output, cotangent) pairs to `.grad`, and leave other tensors' as it was."""
    kept: dict[int, tuple[Any, Any]] = {}
    own = set(map(id, ours))

    def set_aside(outputs: Any) -> None:
        edges = [get_gradient_edge(y).node for y in outputs if getattr(y, "requires_grad", False)]
        for node in nodes_behind(edges):
            if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in own:
                kept.setdefault(id(leaf), (leaf, leaf.grad))
                leaf.grad = None if leaf.grad is kept[id(leaf)][1] else leaf.grad

    def inner_pass(backward: Function) -> Function:
        def run(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            set_aside(_private.tree_leaves(tensors))
            return backward(tensors, *args, **kwargs)

        return run

    outputs, cotangents = zip(*used, strict=True)
    set_aside(outputs)
    try:
        with patched(torch.autograd, "backward", inner_pass), origins.on_this_thread():
            _private.run_backward(outputs, cotangents, False, False, (), True, accumulate_grad=True)
    finally:
        for leaf, gradient in kept.values():
            leaf.grad = gradient


@contextmanager
def training(tensors: Arrays) -> Iterator[Parameters]:
    with torch.enable_grad():
        yield Parameters(tensors)


def evaluation(mode: Mode) -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = getattr(torch, mode)()
    return context
