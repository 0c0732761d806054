"""Looking at what a native Function's `backward` returns, before the engine casts and sums it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction

from gradharness.backends.torch.arrays import describe
from gradharness.backends.torch.hooks.origins import origin_of
from gradharness.findings import finding
from gradharness.guards.patching import patched
from gradharness.guards.recorder import listeners, report_rule
from gradharness.results import ArrayInfo
from gradharness.sites import definition_site
from gradharness.spaces import inspect_cotangent


@contextmanager
def inspected() -> Iterator[None]:
    with ExitStack() as stack:
        for name in {"apply", "apply_boxed"} & set(vars(BackwardCFunction)):
            stack.enter_context(patched(BackwardCFunction, name, _inspecting))
        yield


def _inspecting(apply: Callable[..., Any]) -> Callable[..., Any]:
    def run(node: Any, *cotangents: Any) -> Any:
        returned = apply(node, *cotangents)
        if listeners():
            _inspect(node, returned if isinstance(returned, tuple) else (returned,))
        return returned

    return run


def _inspect(node: Any, returned: tuple[Any, ...]) -> None:
    function = node._forward_cls
    method = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    site = definition_site(getattr(function, method))
    if site is None:  # torch's own, or our `custom_vjp`, which has looked already
        return
    rule, needed = f"{function.__name__}.{method}", node.needs_input_grad
    names = _argument_names(function, len(needed))
    if len(returned) < len(names) or any(extra is not None for extra in returned[len(names) :]):
        message = (
            f"{rule} returns {len(returned)} gradients, not one for each of {', '.join(names)}"
        )
        report_rule(finding("structure", "backward", message, site))
        return
    spaces = (edge._input_metadata[slot] for edge, slot in node.next_functions if edge is not None)
    differentiated = [
        (n, g) for n, g, wanted in zip(names, returned, needed, strict=False) if wanted
    ]
    for (name, cotangent), space in zip(differentiated, spaces, strict=True):
        if cotangent is None or space.is_nested_tensor:
            continue
        expected = describe(space)
        if isinstance(cotangent, torch.Tensor):
            found = describe(cotangent)
            if origin_of(node).autocast:  # Mixed precision counts on the engine's cast.
                found = replace(found, dtype=expected.dtype)
            inspect_cotangent(rule, name, expected, found, site)
            continue
        if isinstance(cotangent, np.ndarray):
            found = ArrayInfo(cotangent.shape, str(cotangent.dtype), "cpu")
            inspect_cotangent(rule, name, expected, found, site)
        message = f"{rule} returns a {type(cotangent).__name__} for {name}, which is a tensor"
        report_rule(finding("structure", "backward", message, site, leaf=name))


def _argument_names(function: Any, count: int) -> list[str]:
    parameters = inspect.signature(function.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if function.setup_context is torch.autograd.Function.setup_context:
        names = names[1:]  # ctx
    return names[:count] + [f"argument {i}" for i in range(len(names), count)]
