"""Reverse mode, forward mode and batching.

`torch.func` nests freely, but refuses a Function with no `setup_context` and a module that updates
its buffers. So reverse mode is plain autograd wherever it can be, as it is in training.
"""

import re
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Self

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge

from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction, Pullback
from gradharness.backends.torch import _private, training
from gradharness.backends.torch.error_patterns import NEEDS_A_LEAF, NO_GRAPH, NO_RULE, REENTRANT
from gradharness.backends.torch.hooks import origins, rules
from gradharness.backends.torch.settings import saved_random_state
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Array
from gradharness.hooking.recorder import listeners, quiet

# It gives a tensor over the same memory, which autograd does not track as a view.
_alias = _private.operator("_unsafe_view")
_being_differentiated: ContextVar[bool] = ContextVar("being_differentiated", default=False)


def vjp(f: FlatFunction, primals: Arrays, *, retain: bool = False) -> tuple[Arrays, Pullback]:
    if _private.transforms_are_active():
        return _functional_vjp(f, primals)
    nested, rewind = _being_differentiated.get(), saved_random_state()

    def forward() -> tuple[_Arguments, Arrays]:
        with (
            torch.enable_grad(),
            _differentiating(),
            rules.recording_non_differentiable,
            hiding_graph() if nested else nullcontext(),
        ):
            return _Arguments.run(f, primals)

    arguments, outputs = forward()
    arguments.write_back()

    def pullback(cotangents: Cotangents) -> Cotangents:
        if not (used := training.used_outputs(outputs, cotangents)) or not primals:
            return [None] * len(primals)
        create_graph, forget = nested or _being_differentiated.get(), _saved_events()
        with _unsupported_if_no_rule(), origins.on_this_thread():
            with suppress(_OwnBackwardPass):
                return arguments.gradients(used, retain or create_graph, create_graph)
            if create_graph:
                raise Unsupported("a rule that runs a backward pass of its own has no derivative")
            # Such a rule works only in a pass that adds to `.grad`, and the graph is spent.
            forget()
            rewind()
            for recorder in listeners():
                recorder.reentered = True
            with quiet():
                again, results = forward()
            return again.accumulated(training.used_outputs(results, cotangents))

    return outputs, pullback


class _OwnBackwardPass(Exception):
    """A rule calls `backward` itself, as a reentrant checkpoint does."""


def _saved_events() -> Callable[[], None]:
    """Return a function that drops the guards' events from now on, for code that is run again."""
    recorded = [(recorder.events, len(recorder.events)) for recorder in listeners()]

    def forget() -> None:
        for events, count in recorded:
            del events[count:]

    return forget


def _functional_vjp(f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
    def split(*inputs: Array) -> tuple[Arrays, Arrays]:
        outputs = list(f(inputs))
        return [y for y in outputs if _is_inexact(y)], outputs

    with _differentiating():
        inexact, pull, others = torch.func.vjp(split, *primals, has_aux=True)
    differentiable = iter(inexact)
    outputs = [next(differentiable) if _is_inexact(y) else y for y in others]

    def pullback(cotangents: Cotangents) -> Cotangents:
        pairs = zip(outputs, cotangents, strict=True)
        given = [torch.zeros_like(y) if g is None else g for y, g in pairs if _is_inexact(y)]
        with _unsupported_if_no_rule(), origins.on_this_thread():
            return list(pull(given))

    return outputs, pullback


def jvp(f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
    # A dual number's tangent takes its primal's layout, so the primal's elements must not overlap.
    primals = [x.contiguous() if 0 in x.stride() else x for x in primals]
    outermost = _private.forward_ad_level() < 0 and not _private.transforms_are_active()
    rewind = saved_random_state()
    with _differentiating():
        try:
            ys, ts = torch.func.jvp(lambda *x: list(f(x)), tuple(primals), tuple(tangents))
            return ys, [t if _is_inexact(y) else None for y, t in zip(ys, ts, strict=True)]
        except RuntimeError:
            if not outermost:
                raise
        # Dual numbers do not nest, but accept what `torch.func` refuses. A real error recurs.
        rewind()
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, t) for x, t in zip(primals, tangents, strict=True)]
            unpacked = [forward_ad.unpack_dual(y) for y in f(duals)]
    return [y.primal for y in unpacked], [y.tangent for y in unpacked]


def vmap(f: FlatFunction) -> FlatFunction:
    def batched(arrays: Arrays) -> Arrays:
        # A Function's own `vmap` rule must honour `in_dims`, so each nesting uses another axis.
        axis = -1 if _being_differentiated.get() else 0
        mapped = torch.func.vmap(lambda *x: list(f(x)), in_dims=axis, randomness="same")
        with _unsupported_if_no_rule(), hiding_graph():
            return list(mapped(*(array.movedim(0, axis) for array in arrays)))

    return batched


def lacks_graph(error: BaseException) -> bool:
    """Return whether the error comes from code that needed `requires_grad` and found none."""
    if isinstance(error, AssertionError):
        lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:]]
        return any(re.match(r"assert (?!not ).*\.requires_grad", line) for line in lines)
    return bool(NO_GRAPH.search(str(error)))


@contextmanager
def hiding_graph() -> Iterator[None]:
    """Raise `Unsupported` if f needs the graph or leaves that a transform has hidden from it."""
    try:
        yield
    except (RuntimeError, ValueError, AttributeError, AssertionError) as error:
        if lacks_graph(error) or NEEDS_A_LEAF.search(str(error)):
            raise Unsupported("f handles its own graph, which this transform hides") from error
        raise


@contextmanager
def _differentiating() -> Iterator[None]:
    token = _being_differentiated.set(True)
    try:
        with _unsupported_if_no_rule():
            yield
    finally:
        _being_differentiated.reset(token)


@contextmanager
def _unsupported_if_no_rule() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, Unsupported) and NO_RULE.search(str(error)):
            raise Unsupported(f"torch: {str(error).splitlines()[0]}") from error
        raise


class _Arguments:
    """The tensors that f is given: aliases of the primals that autograd tracks."""

    def __init__(self, primals: Arrays, *, as_leaves: bool) -> None:
        self._primals = primals
        self._leaves = [_alias(x, x.shape).requires_grad_() for x in primals]
        self._tensors = self._leaves if as_leaves else [_alias(x, x.shape) for x in self._leaves]
        self._metadata = [_metadata(tensor) for tensor in self._tensors]
        self._edges = tuple(get_gradient_edge(tensor) for tensor in self._tensors)

    @classmethod
    def run(cls, f: FlatFunction, primals: Arrays) -> tuple[Self, Arrays]:
        """Run f, and return its arguments and its outputs.

        The arguments are not leaves: autograd refuses a write to a leaf, and we want to report it.
        If f raises because it needs leaves, it is run again with them.
        """
        rewind, forget = saved_random_state(), _saved_events()
        try:
            arguments = cls(primals, as_leaves=False)
            return arguments, f(list(arguments._tensors))
        except (RuntimeError, ValueError) as error:
            if not NEEDS_A_LEAF.search(str(error)):
                raise
        rewind()
        forget()
        arguments = cls(primals, as_leaves=True)
        return arguments, f(list(arguments._tensors))

    def write_back(self) -> None:
        """Pass on to the primals any change of metadata, as by `x.t_()` or `x.data = y`."""
        for primal, tensor, was in zip(self._primals, self._tensors, self._metadata, strict=True):
            if not primal.requires_grad and _metadata(tensor) != was:
                primal.data = tensor.data

    def gradients(self, used: list[tuple[Array, Array]], retain: bool, graph: bool) -> Cotangents:
        """Backpropagate (output, cotangent) pairs, given `retain_graph` and `create_graph`."""
        leaves = [leaf for leaf in self._leaves if leaf.is_leaf]
        for leaf in leaves:
            leaf.grad = None
        try:  # `autograd.grad` would import sympy, which takes longer than a whole test.
            gradients = _private.run_backward(
                *zip(*used, strict=True), retain, graph, self._edges, True, accumulate_grad=False
            )
        except RuntimeError as error:
            if REENTRANT.search(str(error)):
                raise _OwnBackwardPass from error
            raise
        if any(leaf.grad is not None for leaf in leaves):
            raise _OwnBackwardPass
        self.write_back()
        return list(gradients)

    def accumulated(self, used: list[tuple[Array, Array]]) -> Cotangents:
        training.accumulate(used, self._leaves)
        return [leaf.grad for leaf in self._leaves]


def _metadata(tensor: Array) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _is_inexact(tensor: Array) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())
