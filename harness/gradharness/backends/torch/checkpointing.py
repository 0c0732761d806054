"""Activation checkpointing of both kinds: torch's own, and a quick imitation of it.

torch's imports the compiler, which takes longer than starting a test. So the imitation goes first,
and torch's decides whenever that changes anything.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction, Partial
from gradharness.backends.torch.settings import saved_random_state
from gradharness.backends.torch.training import accumulate, used_outputs
from gradharness.core.trees import Array


def checkpointed(f: FlatFunction, *, reentrant: bool, imitated: bool) -> FlatFunction:
    def run(arrays: Arrays) -> Arrays:
        if not imitated:
            # torch saves the arguments, so a buffer that f updates must not be among them.
            varying = tuple(x.requires_grad for x in arrays)
            part, given = Partial(f, arrays, varying), compress(arrays, varying)
            return list(checkpoint(lambda *x: tuple(part(x)), *given, use_reentrant=reentrant))
        again = _replay(f)
        if reentrant:
            return list(_Reentrant.apply(f, again, *arrays))
        return _saving_nothing(lambda: f(arrays), lambda: again(arrays))

    return run


def _replay(f: FlatFunction) -> FlatFunction:
    """Return f with a graph, and with the random numbers that come next."""
    rewind = saved_random_state()

    def run(arrays: Arrays) -> Arrays:
        restore = saved_random_state()
        rewind()
        try:
            with torch.enable_grad():
                return f(arrays)
        finally:
            restore()

    return run


class _Recomputed(Exception):
    """Ends the second run at the last saved tensor, and passes through f, as torch's does."""


def _saving_nothing(run: Callable[[], Arrays], run_again: Callable[[], Arrays]) -> Arrays:
    """Recompute the saved tensors when the first is needed. Each can be had once, as it was."""
    kinds: list[tuple[Any, ...]] = []
    recomputed: dict[int, Array] = {}
    is_due = False

    def forget(tensor: Array) -> int:
        kinds.append((tensor.shape, tensor.dtype, tensor.device))
        return len(kinds) - 1

    def keep(tensor: Array) -> Array:
        kept = recomputed[len(recomputed)] = tensor.detach()
        if len(recomputed) == len(kinds):
            raise _Recomputed
        return kept

    def unpack(number: int) -> Array:
        nonlocal is_due
        if is_due:
            is_due = False
            with suppress(_Recomputed), saved_tensors_hooks(keep, lambda tensor: tensor):
                run_again()
            if kinds != [(x.shape, x.dtype, x.device) for x in recomputed.values()]:
                raise RuntimeError("other tensors were saved the second time")
        return recomputed.pop(number)

    with saved_tensors_hooks(forget, unpack):
        outputs = run()
    is_due = True
    return outputs


class _Reentrant(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, f: FlatFunction, again: FlatFunction, *arrays: Array) -> Any:
        ctx.again, ctx.arrays = again, arrays
        return tuple(f(arrays))

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Cotangents:
        inputs = [x.detach().requires_grad_(x.requires_grad) for x in ctx.arrays]
        accumulate(used_outputs(ctx.again(inputs), cotangents), [*inputs, *ctx.arrays])
        return None, None, *(x.grad for x in inputs)
