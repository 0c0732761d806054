"""Looking at a native Function's `backward`, before the engine casts and sums what it returns."""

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
from torch.utils._pytree import tree_leaves, tree_unflatten

from gradharness.backends.torch.arrays import describe, peek
from gradharness.backends.torch.hooks.origins import origin_of
from gradharness.backends.torch.sim.limits import note_other_kernel
from gradharness.backends.torch.sim.memory import is_simulated
from gradharness.core.findings import finding
from gradharness.core.results import ArrayInfo, Remark
from gradharness.core.source_lines import Site, definition_site
from gradharness.hooking.cotangent_match import inspect_cotangent
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import listeners, report_rule, report_rule_site
from gradharness.hooking.write_detection import lending, notes_rule_writes


@contextmanager
def inspected() -> Iterator[None]:
    with ExitStack() as stack:
        for name in {"apply", "apply_boxed"} & set(vars(BackwardCFunction)):
            stack.enter_context(patched(BackwardCFunction, name, _inspecting))
        yield


def _inspecting(apply: Callable[..., Any]) -> Callable[..., Any]:
    def run(node: Any, *cotangents: Any) -> Any:
        rule = _rule_of(node) if listeners() or notes_rule_writes() else None
        if rule is None:
            return apply(node, *cotangents)
        before = _versions(node)
        tensors = [g for g in tree_leaves(cotangents) if isinstance(g, torch.Tensor)]
        with lending(tensors, peek, rule.name, rule.site):
            returned = apply(node, *cotangents)
        if listeners():
            report_rule_site(rule.site)
            if rule.operator and any(is_simulated(g.device) for g in tensors):
                note_other_kernel(rule.operator)  # Its forward pass may have bypassed sim.
            _note_writes_to_context(rule, before, _versions(node))
            _inspect(rule, node, returned if isinstance(returned, tuple) else (returned,))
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
    site: Site
    arguments: list[str]
    operator: Any = None


def _rule_of(node: Any) -> _Rule | None:
    """None for torch's own, and for our `custom_vjp`, which does its own looking."""
    function = node._forward_cls
    while inner := _transformed_from(function):
        function = inner
    is_operator = function.__name__.startswith("GeneratedBackwardFor_")
    return _of_operator(node) if is_operator else _of_function(function)


def _transformed_from(function: Any) -> Any:
    """Each of `torch.func`'s transforms wraps a Function in one of its own."""
    backward = function.backward
    if getattr(backward, "__module__", None) != "torch._functorch.autograd_function":
        return None
    return inspect.getclosurevars(backward).nonlocals.get("autograd_function")


def _of_function(function: Any) -> _Rule | None:
    method = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    if (site := _site_of(getattr(function, method))) is None:
        return None
    parameters = inspect.signature(function.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    takes_ctx = function.setup_context is torch.autograd.Function.setup_context
    return _Rule(f"{function.__name__}.{method}", site, names[takes_ctx:])


def _of_operator(node: Any) -> _Rule | None:
    """`torch.library` makes a Function for each, and spreads a list of tensors over its inputs."""
    closure = inspect.getclosurevars(node._forward_cls.backward).nonlocals
    if inner := closure.get("orig_backward"):
        closure = inspect.getclosurevars(inner).nonlocals
    op, info = closure.get("op"), closure.get("info")
    if not (op and info and (site := _site_of(info._backward_fn))):
        return None
    names = [argument.name for argument in op._schema.arguments]
    if inner:
        spec = node._pt_metadata.input_spec
        given = tree_unflatten(range(spec.num_leaves), spec)
        names = [
            f"{name}[{i}]" if isinstance(value, list) else name
            for name, value in zip(names, given, strict=False)
            for i in range(len(tree_leaves(value)))
        ]
    return _Rule(f"the backward of {op.name()}", site, names, op)


def _note_writes_to_context(rule: _Rule, before: dict[str, int], after: dict[str, int]) -> None:
    """A note, since it may be scratch space."""
    for name, version in after.items():
        if before.get(name, version) != version:
            harm = "which a second backward pass would start from"
            report_rule(Remark("structure", "note", f"{rule.name} writes to ctx.{name}, {harm}"))


def _inspect(rule: _Rule, node: Any, returned: tuple[Any, ...]) -> None:
    site, needed = rule.site, node.needs_input_grad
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


def _site_of(backward: Callable[..., Any] | None) -> Site | None:
    """A finding quotes its line, and `@staticmethod` would say nothing."""
    site = definition_site(backward)
    while site and linecache.getline(*site).lstrip().startswith("@"):
        site = Site(site.file, site.line + 1)
    return site
