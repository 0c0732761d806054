"""Looking at what a native Function's `backward` returns, before the engine casts and sums it."""

import inspect
import linecache
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction

from gradharness.backends.torch.arrays import describe
from gradharness.backends.torch.hooks.origins import origin_of
from gradharness.findings import finding
from gradharness.guards.patching import patched
from gradharness.guards.recorder import listeners, report_rule, report_rule_site
from gradharness.results import ArrayInfo, Remark
from gradharness.sites import Site, definition_site
from gradharness.spaces import inspect_cotangent


@contextmanager
def inspected() -> Iterator[None]:
    with ExitStack() as stack:
        for name in {"apply", "apply_boxed"} & set(vars(BackwardCFunction)):
            stack.enter_context(patched(BackwardCFunction, name, _inspecting))
        yield


def _inspecting(apply: Callable[..., Any]) -> Callable[..., Any]:
    def run(node: Any, *cotangents: Any) -> Any:
        before = _versions(node)
        returned = apply(node, *cotangents)
        if listeners():
            written = [
                name for name, now in _versions(node).items() if before.get(name, now) != now
            ]
            _inspect(node, returned if isinstance(returned, tuple) else (returned,), written)
        return returned

    return run


def _versions(node: Any) -> dict[str, int]:
    """Of the tensors that are attributes of `ctx`. torch watches only those that are saved."""
    return {
        name: value._version
        for name, value in vars(node).items()
        if isinstance(value, torch.Tensor) and not value.is_inference()
    }


class _Rule(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: list[str]


def _rule_of(function: Any) -> _Rule:
    if function.__name__.startswith("GeneratedBackwardFor_"):  # by `torch.library`
        op = inspect.getclosurevars(function.forward).nonlocals.get("op")
        info = inspect.getclosurevars(function.backward).nonlocals.get("info")
        if op and info and info._backward_fn:
            names = [argument.name for argument in op._schema.arguments]
            return _Rule(f"the backward of {op.name()}", info._backward_fn, names)
    parameters = inspect.signature(function.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    takes_ctx = function.setup_context is torch.autograd.Function.setup_context
    method = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    return _Rule(f"{function.__name__}.{method}", getattr(function, method), names[takes_ctx:])


def _inspect(node: Any, returned: tuple[Any, ...], written: list[str]) -> None:
    rule, needed = _rule_of(node._forward_cls), node.needs_input_grad
    site = _past_decorators(definition_site(rule.function))
    if site is None:  # torch's own, or our `custom_vjp`, which has looked already
        return
    report_rule_site(site)
    for name in written:  # A note, since it may be scratch space.
        message = f"{rule.name} writes to ctx.{name}, which a second backward pass would start from"
        report_rule(Remark("structure", "note", message))
    known = rule.arguments[: len(needed)]
    names = known + [f"argument {i}" for i in range(len(known), len(needed))]
    if len(returned) < len(names) or any(extra is not None for extra in returned[len(names) :]):
        message = f"{rule.name} must return a gradient, or None, for each of {', '.join(names)}"
        report_rule(
            finding("structure", "backward", f"{message}, and returns {len(returned)}", site)
        )
        return
    spaces = (edge._input_metadata[slot] for edge, slot in node.next_functions if edge is not None)
    differentiated = compress(zip(names, returned, strict=False), needed)
    for (name, cotangent), space in zip(differentiated, spaces, strict=False):
        if cotangent is not None and not space.is_nested_tensor:
            _inspect_one(
                rule.name, name, describe(space), cotangent, site, origin_of(node).autocast
            )


def _inspect_one(
    rule: str, name: str, expected: ArrayInfo, cotangent: Any, site: Site, autocast: bool
) -> None:
    if isinstance(cotangent, torch.Tensor):
        found = describe(cotangent)
        if autocast:  # Mixed precision counts on the engine's cast.
            found = replace(found, dtype=expected.dtype)
        inspect_cotangent(rule, name, expected, found, site)
        return
    if isinstance(cotangent, np.ndarray):
        found = ArrayInfo(cotangent.shape, str(cotangent.dtype), "cpu")
        inspect_cotangent(rule, name, expected, found, site)
    message = f"{rule} returns a {type(cotangent).__name__} for {name}, which is a tensor"
    report_rule(finding("structure", "backward", message, site, leaf=name))


def _past_decorators(site: Site | None) -> Site | None:
    """A finding quotes its line, and `@staticmethod` would say nothing."""
    while site and linecache.getline(*site).lstrip().startswith("@"):
        site = Site(site.file, site.line + 1)
    return site
