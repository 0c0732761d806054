"""Reverse mode, forward mode and batching.

`torch.func` nests freely, but refuses a Function with no `setup_context` and a module that updates
its buffers. So reverse mode is plain autograd wherever it can be, as it is in training.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch.autograd import forward_ad

from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction, Pullback
from gradharness.backends.torch import marks
from gradharness.backends.torch.arguments import NEEDS_A_LEAF, Arguments
from gradharness.backends.torch.functions import is_inexact
from gradharness.backends.torch.settings import saved_random_state
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Array

# What torch says when it has no rule to apply, as against a rule that goes wrong.
_NO_RULE = re.compile(
    "must implement the jvp function"
    "|Trying to use forward AD with"
    "|Nested forward mode AD is not supported"
    "|must override the setup_context"
    "|does not have vmap support"
    "|Tensor that doesn't have storage"
    "|Batching rule not implemented"
    "|that would mutate a captured Tensor"
    "|don't yet support saved tensor hooks"
    "|does not currently support double backward"
    "|Double backwards is not supported"
    "|derivative for .*_backward.* is not implemented"
    "|heckpoint.* is incompatible with .grad()"
    "|compiled with non-empty donated buffers"
    "|inside of a function being transformed by a functorch transform"
)
# What it says to code that reaches for the graph where there is none.
_NO_GRAPH = re.compile(
    "(doesn't|does not) require grad|has requires_grad=False"
    "|'NoneType' object has no attribute '(register_hook|register_prehook|next_functions)'"
)

_being_differentiated: ContextVar[bool] = ContextVar("being_differentiated", default=False)


def vjp(f: FlatFunction, primals: Arrays, *, retain: bool = False) -> tuple[Arrays, Pullback]:
    if torch._C._are_functorch_transforms_active():
        return _functional_vjp(f, primals)
    nested = _being_differentiated.get()
    with (
        torch.enable_grad(),
        _differentiating(),
        marks.noted,
        transformed() if nested else nullcontext(),
    ):
        arguments, outputs = Arguments.given_to(f, primals)
    arguments.write_back()
    inputs = arguments.edges

    def pullback(cotangents: Cotangents) -> Cotangents:
        pairs = zip(outputs, cotangents, strict=True)
        used = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
        if not used or not inputs:
            return [None] * len(inputs)
        roots, seeds = zip(*used, strict=True)
        traced = nested or _being_differentiated.get()
        arguments.clear_grads()
        # `autograd.grad` would import sympy, which takes longer than a whole test. One thread, so
        # that the rules run in the caller's context.
        with _missing_rules(), torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd._engine_run_backward(
                roots, seeds, retain or traced, traced, inputs, True, accumulate_grad=False
            )
        arguments.refuse_grads()
        arguments.write_back()
        return list(gradients)

    return outputs, pullback


def _functional_vjp(f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
    def split(*inputs: Array) -> tuple[Arrays, Arrays]:
        outputs = list(f(inputs))
        return [y for y in outputs if is_inexact(y)], outputs

    with _differentiating():
        inexact, pull, others = torch.func.vjp(split, *primals, has_aux=True)
    differentiable = iter(inexact)
    outputs = [next(differentiable) if is_inexact(y) else y for y in others]

    def pullback(cotangents: Cotangents) -> Cotangents:
        pairs = zip(outputs, cotangents, strict=True)
        seeds = [torch.zeros_like(y) if g is None else g for y, g in pairs if is_inexact(y)]
        with _missing_rules(), torch.autograd.set_multithreading_enabled(False):
            return list(pull(seeds))

    return outputs, pullback


def jvp(f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
    # A dual number's tangent takes its primal's layout, so the primal's elements must not overlap.
    primals = [x.contiguous() if 0 in x.stride() else x for x in primals]
    alone = forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()
    rewind = saved_random_state()
    with _differentiating():
        try:
            return _functional_jvp(f, primals, tangents)
        except RuntimeError:
            if not alone:
                raise
        # Dual numbers do not nest, but take what `torch.func` refuses. A true error comes again.
        rewind()
        return _dual_jvp(f, primals, tangents)


def _functional_jvp(
    f: FlatFunction, primals: Arrays, tangents: Arrays
) -> tuple[Arrays, Cotangents]:
    outputs, pushed = torch.func.jvp(lambda *x: list(f(x)), tuple(primals), tuple(tangents))
    return outputs, [t if is_inexact(y) else None for y, t in zip(outputs, pushed, strict=True)]


def _dual_jvp(f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, t) for x, t in zip(primals, tangents, strict=True)]
        unpacked = [forward_ad.unpack_dual(y) for y in f(duals)]
    return [y.primal for y in unpacked], [y.tangent for y in unpacked]


def vmap(f: FlatFunction) -> FlatFunction:
    def batched(arrays: Arrays) -> Arrays:
        # A Function's own `vmap` rule must heed `in_dims`, so the two nestings use different axes.
        axis = -1 if _being_differentiated.get() else 0
        mapped = torch.func.vmap(lambda *x: list(f(x)), in_dims=axis, randomness="same")
        with _missing_rules(), transformed():
            return list(mapped(*(array.movedim(0, axis) for array in arrays)))

    return batched


def lacks_graph(error: BaseException) -> bool:
    """Whether code that registers a hook or takes a gradient found no `requires_grad`."""
    if isinstance(error, AssertionError):
        lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:]]
        return any(re.match(r"assert (?!not ).*\.requires_grad", line) for line in lines)
    return bool(_NO_GRAPH.search(str(error)))


@contextmanager
def transformed() -> Iterator[None]:
    """Around an f that is given other tensors than the leaves that it would get in training."""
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
        with _missing_rules():
            yield
    finally:
        _being_differentiated.reset(token)


@contextmanager
def _missing_rules() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, Unsupported) and _NO_RULE.search(str(error)):
            raise Unsupported(f"torch: {str(error).splitlines()[0]}") from error
        raise
