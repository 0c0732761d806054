"""Hooks on hand-written backward rules: Functions in Python and C++, and `torch.library`'s."""

import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.utils.weak import WeakIdKeyDictionary

from gradharness.backends.protocol import Arrays, Connection, Cotangents
from gradharness.backends.torch import _private
from gradharness.backends.torch.arrays import describe, peek
from gradharness.backends.torch.hooks.origins import origin_of
from gradharness.backends.torch.sim.limits import note_other_kernel
from gradharness.backends.torch.sim.memory import is_simulated
from gradharness.core.findings import finding
from gradharness.core.results import ArrayInfo, Remark
from gradharness.core.source_lines import Site, definition_site, is_users, positional_names
from gradharness.core.trees import Array
from gradharness.hooking import recorder
from gradharness.hooking.cotangent_match import inspect_cotangent
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import SharedPatch, patched
from gradharness.hooking.write_detection import collects_rule_writes, detect_rule_writes

_CPP_NODE = re.compile(r"\bCppNode<(.+)>")
_non_differentiable = WeakIdKeyDictionary()


def patches() -> Iterator[AbstractContextManager[None]]:
    """Yield patches that see what a Python rule returns, before the engine casts and sums it."""
    yield patched(BackwardCFunction, "apply", _inspecting)
    if hasattr(BackwardCFunction, "apply_boxed"):  # It is recent. A canary notices a rename.
        yield patched(BackwardCFunction, "apply_boxed", _inspecting)


def _inspecting(apply: Function) -> Function:
    def run(node: Any, *cotangents: Any) -> Any:
        rule = _rule_of(node) if recorder.listeners() or collects_rule_writes() else None
        if rule is None:
            return apply(node, *cotangents)
        before = _versions(node)
        tensors = [g for g in _private.tree_leaves(cotangents) if isinstance(g, torch.Tensor)]
        with detect_rule_writes(tensors, peek, rule.name, rule.site):
            returned = apply(node, *cotangents)
        if recorder.listeners():
            recorder.report_rule_site(rule.site)
            if rule.operator and any(is_simulated(g.device) for g in tensors):
                note_other_kernel(rule.operator)  # Its forward pass may have bypassed sim.
            _note_writes_to_context(rule.name, before, _versions(node))
            _inspect(rule, node, returned if isinstance(returned, tuple) else (returned,))
        return returned

    return run


def _versions(node: Any) -> dict[str, int]:
    """Return the version of each tensor attribute of `ctx`. torch checks only saved tensors."""
    return {
        name: _private.version_of(value)
        for name, value in vars(node).items()
        if isinstance(value, torch.Tensor) and not value.is_inference()
    }


class _Rule(NamedTuple):
    name: str
    site: Site
    arguments: list[str]
    operator: Any = None


def _rule_of(node: Any) -> _Rule | None:
    """Return the user's rule behind a node. Our `custom_vjp` has none here: it checks its own."""
    function = _private.unwrap_function(_private.function_of(node))
    if registered := _private.registered_backward(function):
        return _of_operator(node, *registered)
    method = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    if (site := _site_of(getattr(function, method))) is None:
        return None
    return _Rule(f"{function.__name__}.{method}", site, argument_names(function))


def argument_names(function: Any) -> list[str]:
    takes_ctx = function.setup_context is torch.autograd.Function.setup_context
    return positional_names(function.forward)[takes_ctx:]


def name_of_rule(function: Any) -> str | None:
    """Return what findings call the rule of a Function, or None if it is not the user's."""
    if registered := _private.registered_backward(function):
        return f"the backward of {registered[0].name()}" if _site_of(registered[1]) else None
    method = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    return f"{function.__name__}.{method}" if _site_of(getattr(function, method)) else None


def _of_operator(node: Any, op: Any, backward: Any, flattens_lists: bool) -> _Rule | None:
    if (site := _site_of(backward)) is None:
        return None
    names = [argument.name for argument in _private.schema_of(op).arguments]
    if flattens_lists:
        spec = _private.input_spec_of(node)
        given = _private.tree_unflatten(range(spec.num_leaves), spec)
        names = [
            f"{name}[{i}]" if isinstance(value, list) else name
            for name, value in zip(names, given, strict=False)
            for i in range(len(_private.tree_leaves(value)))
        ]
    return _Rule(f"the backward of {op.name()}", site, names, op)


def _note_writes_to_context(rule: str, before: dict[str, int], after: dict[str, int]) -> None:
    """Report a changed attribute of `ctx`. It is only a note, since it may be scratch space."""
    for name, version in after.items():
        if before.get(name, version) != version:
            note = f"{rule} writes to ctx.{name}, which a second backward pass would start from"
            recorder.report_rule(Remark("structure", "note", note))


def _inspect(rule: _Rule, node: Any, returned: tuple[Any, ...]) -> None:
    site, needed, autocast = rule.site, node.needs_input_grad, origin_of(node).autocast
    known = rule.arguments[: len(needed)]
    names = known + [f"argument {i}" for i in range(len(known), len(needed))]
    if len(returned) < len(names) or any(extra is not None for extra in returned[len(names) :]):
        message = f"{rule.name} must return a gradient, or None, for each of {', '.join(names)}"
        message += f", and returns {len(returned)}"
        recorder.report_rule(finding("structure", "backward", message, site))
        return
    inputs = (_private.input_metadata_of(edge)[i] for edge, i in node.next_functions if edge)
    differentiated = compress(zip(names, returned, strict=False), needed)
    for (name, g), metadata in zip(differentiated, inputs, strict=False):
        if g is None or metadata.is_nested_tensor:
            continue
        expected = describe(metadata)
        if isinstance(g, torch.Tensor):
            # Mixed precision relies on the engine's cast.
            found = replace(describe(g), dtype=expected.dtype) if autocast else describe(g)
            if _is_broadcast(found.shape, of=expected.shape):
                note = f"{rule.name} returns {found} for {name}, which torch sums to {expected}"
                recorder.report_rule(Remark("shape", "note", note))
                found = replace(found, shape=expected.shape)
            inspect_cotangent(rule.name, name, expected, found, site)
            continue
        if isinstance(g, np.ndarray):
            found = ArrayInfo(g.shape, str(g.dtype), "cpu")
            inspect_cotangent(rule.name, name, expected, found, site)
        message = f"{rule.name} returns a {type(g).__name__} for {name}, which is a tensor"
        recorder.report_rule(finding("structure", "backward", message, site, leaf=name))


def _is_broadcast(shape: tuple[int, ...], *, of: tuple[int, ...]) -> bool:
    pairs = zip(reversed(of), reversed(shape), strict=False)
    return shape != of and len(shape) >= len(of) and all(n in (1, m) for n, m in pairs)


def _site_of(backward: Function | None) -> Site | None:
    """Return the rule's `def` line, skipping decorators, since a finding quotes that line."""
    site = definition_site(backward)
    while site and linecache.getline(*site).lstrip().startswith("@"):
        site = Site(site.file, site.line + 1)
    return site


@contextmanager
def watching_cpp_rules(outputs: Arrays) -> Iterator[None]:
    """Hook the nodes of C++ Functions, which no patch can reach, in the graph of `outputs`.

    What such a rule returns is not checked: the engine casts and sums it before any hook runs.
    """
    with ExitStack() as stack:
        watched = outputs if recorder.listeners() or collects_rule_writes() else ()
        for node in nodes_behind([output.grad_fn for output in watched]):
            if function := _CPP_NODE.search(node.name()):
                stack.enter_context(_hooked(node, f"{function[1]}::backward"))
        yield


def nodes_behind(roots: list[Any]) -> Iterator[Any]:
    seen, waiting = set(), roots.copy()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [edge for edge, _ in node.next_functions]
            yield node


@contextmanager
def _hooked(node: Any, rule: str) -> Iterator[None]:
    running = ExitStack()

    def before(cotangents: Cotangents) -> None:
        recorder.report_compiled_rule(rule)
        running.enter_context(
            detect_rule_writes([g for g in cotangents if g is not None], peek, rule, None)
        )

    with node.register_prehook(before), node.register_hook(lambda *_: running.close()):
        yield


def connection(output: Array) -> Connection:
    """Tell an output that a Function marks as non-differentiable from one only detached."""
    if output.requires_grad:
        return "connected"
    return "waived" if output in _non_differentiable else "detached"


def _recording_marks(mark: Function) -> Function:
    @_private.untraced
    def run(ctx: Any, *outputs: Array) -> None:
        # The compiler marks whatever is detached, which says nothing of what the user meant.
        if is_users(sys._getframe(1).f_globals.get("__name__")):
            _non_differentiable.update((output, True) for output in outputs)
        mark(ctx, *outputs)

    return run


recording_non_differentiable = SharedPatch(
    lambda: [patched(FunctionCtx, "mark_non_differentiable", _recording_marks)]
)
