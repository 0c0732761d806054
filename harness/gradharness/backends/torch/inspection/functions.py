"""Intercepting the forward code of every `autograd.Function`.

Patching `apply` would miss a name that was bound earlier. But `apply` makes its context before it
looks `forward` up, so a class can be patched when its first context is made.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from gradharness.backends.torch import _private
from gradharness.backends.torch.hooks.rules import name_of_rule
from gradharness.core.errors import Unsupported
from gradharness.hooking.patching import patched


class ForwardCall(NamedTuple):
    function: Any  # the class
    ctx: Any
    args: Sequence[Any]  # those of `apply`
    run: Callable[..., Any]  # the forward code, which takes `args`


@contextmanager
def intercepted(handle: Callable[[ForwardCall], Any]) -> Iterator[None]:
    """Send the forward code of each Function that is applied inside to `handle`."""
    newest: dict[Any, Any] = {}  # each class's context

    def wrapping(function: Any, forward: Callable[..., Any]) -> Any:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if (ctx := newest.get(function)) is None:  # as when a subclass calls this directly
                return forward(*args, **kwargs)
            newest[function], count = None, int(bool(args) and args[0] is ctx)
            code = functools.partial(forward, *args[:count], **kwargs)
            return handle(ForwardCall(function, ctx, args[count:], code))

        return staticmethod(run)

    def on_context(ctx: Any) -> None:
        if (function := _private.function_of(ctx)) not in newest:
            stack.enter_context(patched(function, "forward", functools.partial(wrapping, function)))
        newest[function] = ctx

    with ExitStack() as stack:
        stack.enter_context(patched(BackwardCFunction, "__init__", lambda _: on_context))
        yield


class Nesting:
    """Tells whether the running code is inside a Function, where autograd does not look."""

    def __init__(self) -> None:
        self.depth = 0

    def tracked(self) -> AbstractContextManager[None]:
        return intercepted(self._run)

    def _run(self, call: ForwardCall) -> Any:
        self.depth += 1
        try:
            return call.run(*call.args)
        finally:
            self.depth -= 1


@contextmanager
def differentiated_by_autograd() -> Iterator[None]:
    """Replace each hand-written `backward` by autograd's derivative of the `forward` beside it."""

    def forward(call: ForwardCall) -> Any:
        if call.function not in replaced and not name_of_rule(call.function):
            return call.run(*call.args)
        inputs = [x.detach().requires_grad_() if _is_tracked(x) else x for x in call.args]
        with torch.enable_grad():
            returned = call.run(*(x.clone() if _is_tracked(x) else x for x in inputs))
        outputs = returned if isinstance(returned, tuple) else (returned,)
        if any(map(_is_tracked, inputs)) and not any(map(_is_tracked, outputs)):
            raise Unsupported("autograd cannot differentiate the forward code")
        call.ctx.plain_graph = inputs, outputs
        if call.function not in replaced:
            replaced.add(call.function)
            stack.enter_context(
                patched(call.function, "backward", lambda _: staticmethod(backward))
            )
        detached = tuple(y.detach() if _is_tracked(y) else y for y in outputs)
        return detached if isinstance(returned, tuple) else detached[0]

    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        inputs, outputs = ctx.plain_graph
        pairs = zip(outputs, cotangents, strict=True)
        ys, gs = zip(*[(y, g) for y, g in pairs if _is_tracked(y) and g is not None], strict=True)
        found = iter(torch.autograd.grad(ys, [*filter(_is_tracked, inputs)], gs, allow_unused=True))
        return tuple(next(found) if _is_tracked(x) else None for x in inputs)

    replaced: set[Any] = set()

    with ExitStack() as stack, intercepted(forward):
        yield


def _is_tracked(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.requires_grad)
