"""Finding where values leave autograd's graph, and holding those values fixed.

A stop is an operation that takes a tensor with a graph and returns numbers with none. `detach`,
`.data`, `item()` and everything under `no_grad` are stops in that one sense.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradharness.backends.inspection import Stop
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.backends.torch import _private
from gradharness.backends.torch.inspection.functions import Nesting
from gradharness.core.source_lines import Site, definition_site, user_site

_PADDED = {torch.nn.functional.embedding, torch.nn.functional.embedding_bag}
# These take only a shape, a dtype and a device from their tensor.
_CONSTANT = ("_like", "new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided")
_SPECTRAL_NORM = ("_power_method", "compute_weight")  # torch's two, which hold their vectors fixed


class _Stops(TorchFunctionMode):  # type: ignore[misc]
    """Passes each stopped value through `meet`."""

    def __init__(self, meet: Callable[[Stop, Any], Any]) -> None:
        super().__init__()
        self._meet, self._nesting = meet, Nesting()
        self._no_grad: Stop | None = None  # the block that turned gradients off

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._nesting.tracked(), self:
            yield

    @_private.untraced
    def __torch_function__(
        self, f: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(f, "__name__", "")
        if name == "_set_grad_enabled" and torch.is_grad_enabled():
            self._no_grad = None if args[0] else _no_grad_block()
        given = _private.tree_leaves((args, kwargs))
        if self._nesting.depth or name.endswith(_CONSTANT) or not any(map(_is_tracked, given)):
            return f(*args, **kwargs)
        if f in _PADDED and kwargs.get("padding_idx") is not None and torch.is_grad_enabled():
            return f(args[0], self._with_padding_row(args[1], kwargs["padding_idx"]), **kwargs)
        if f is torch.nn.functional.gumbel_softmax and kwargs["hard"] and torch.is_grad_enabled():
            return self._straight_through(f(*args, **kwargs | {"hard": False}), kwargs["dim"])
        result = f(*args, **kwargs)
        values = result if isinstance(result, tuple | list) else [result]
        if not any(map(_is_stopped, values)) or any(map(_is_tracked, values)):
            return result
        operation = f".{f.__self__.__name__}" if name == "__get__" else f"{name.strip('_')}()"  # type: ignore[attr-defined]
        stop = None if torch.is_grad_enabled() else self._no_grad
        held = self._meet(stop or Stop(operation, user_site()), result)
        return result.copy_(held) if result is given[0] and held is not result else held

    def _straight_through(self, soft: Any, dim: int) -> Any:
        hard = torch.zeros_like(soft).scatter_(dim, soft.argmax(dim, keepdim=True), 1)
        stop = Stop("gumbel_softmax", user_site(), documented=True)
        return soft + self._meet(stop, hard - soft.detach())

    def _with_padding_row(self, weight: Any, index: int) -> Any:
        row = weight[index].detach()
        held = self._meet(Stop("padding_idx", user_site(), documented=True), row)
        return weight if held is row else weight.select_scatter(held, 0, index)


def stops_in(run: Callable[[], object]) -> list[Stop]:
    found: dict[Stop, None] = {}

    def note(stop: Stop, value: Any) -> Any:
        found[stop] = None
        return value

    with _Stops(note).active():
        run()
    return list(found)


def holding(
    f: FlatFunction, origin: Arrays, varying: Sequence[bool], stops: Collection[Stop]
) -> FlatFunction:
    """Record the stopped values at `origin`, and return f with those played back in order."""
    recorded: dict[Stop, list[Any]] = defaultdict(list)

    def run(arrays: Arrays, meet: Callable[[Stop, Any], Any]) -> Arrays:
        # As in a differentiated run, or nothing would have a graph to leave.
        tracked = [
            x.detach().requires_grad_().clone() if varies else x
            for x, varies in zip(arrays, varying, strict=True)
        ]
        with _Stops(meet).active():
            return f(tracked)

    def record(stop: Stop, value: Any) -> Any:
        if stop in stops:
            recorded[stop].append(_copy(value))
        return value

    def held(arrays: Arrays) -> Arrays:
        queues = {stop: iter(values) for stop, values in recorded.items()}

        def replay(stop: Stop, value: Any) -> Any:
            old = next(queues[stop], None) if stop in queues else None
            same_shape = getattr(old, "shape", None) == getattr(value, "shape", None)
            return _copy(old) if old is not None and same_shape else value

        return run(arrays, replay)

    run(origin, record)
    return held


def _no_grad_block() -> Stop:
    """Return the `with` statement, or the decorated function, that is turning gradients off."""
    site: Site | None = user_site()
    for frame, _ in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "torch.utils._contextlib" and (decorated := frame.f_locals.get("func")):
            module, name = decorated.__module__, decorated.__name__
            site = definition_site(decorated) or site
        elif module.startswith(("gradharness.", "torch.autograd.grad_mode", "torch.overrides")):
            continue
        else:
            name = frame.f_code.co_name
        if module.startswith("torch.nn.utils.") and name in _SPECTRAL_NORM:
            return Stop("spectral_norm's power iteration", site, documented=True)
        break
    return Stop("no_grad", site)


def _is_tracked(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.requires_grad)


def _is_stopped(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        # Under `torch.func` a tensor has a graph that `requires_grad` does not show.
        is_inexact = value.is_floating_point() or value.is_complex()
        return bool(is_inexact and not _private.is_transform_wrapper(value))
    return isinstance(value, float | complex) or (
        isinstance(value, list) and any(map(_is_stopped, value))
    )


def _copy(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)([_copy(item) for item in value])
    return value.clone() if isinstance(value, torch.Tensor) else value
