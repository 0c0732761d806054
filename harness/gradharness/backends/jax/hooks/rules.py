"""Hooks on hand-written rules: which ran, and what a `jax.custom_vjp` rule really returned."""

import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeAlias

import jax
import numpy as np

from gradharness.backends.jax import _private
from gradharness.backends.jax._private import Call, hooked
from gradharness.backends.jax.devices import DevicePair, guarded_pair, is_numpy
from gradharness.backends.jax.hooks.event_primitive import (
    PendingEvent,
    apart_from_the_caller,
    with_reports,
)
from gradharness.core.dtypes import is_inexact
from gradharness.core.findings import finding
from gradharness.core.results import ArrayInfo
from gradharness.core.source_lines import Site, definition_site, positional_names
from gradharness.hooking.cotangent_match import inspect_cotangent
from gradharness.hooking.patching import SharedPatch, patched
from gradharness.hooking.recorder import Recorder, isolated, report_rule, report_rule_site

Rule: TypeAlias = Callable[..., Any]


def _patches() -> Iterator[AbstractContextManager[None]]:
    yield hooked(jax.custom_jvp, "__call__", _jvp_called, "self")
    yield hooked(jax.custom_vjp, "__call__", _vjp_called, "self", "args", "kwargs")
    for table in _private.RULE_TABLES:
        yield patched(_private.ad, table, _ReportingTable)


hooks = SharedPatch(_patches)


class _ReportingTable(UserDict[Any, Rule]):
    """A view of one of JAX's tables of primitive rules, in which the user's report their site."""

    def __init__(self, rules: dict[Any, Rule]) -> None:
        self.data = rules  # Not a copy, so that a rule registered meanwhile stays.

    def __getitem__(self, primitive: Any) -> Rule:
        return _reporting(self.data[primitive], _bound_rule_site(self.data[primitive]))


def _reporting(rule: Rule, site: Site | None) -> Rule:
    """Wrap a rule to report that it ran. It then gets more checks, even from a cached trace."""
    return _private.wrapped(rule, lambda call: with_reports(call(), [site])) if site else rule


def _bound_rule_site(rule: Any) -> Site | None:
    """Find the user's rule, which `ad.defjvp` or `ad.deflinear2` has put inside a partial."""
    if isinstance(rule, functools.partial):
        return _bound_rule_site((rule.func, *rule.args))
    if isinstance(rule, tuple):
        return next(filter(None, map(_bound_rule_site, rule)), None)
    return definition_site(rule) if callable(rule) else None


def _enclosed_rule_site(rule: Any, closure: Any, maker: str, variable: str) -> Site | None:
    """Find the user's rule in a variable of `closure`, if JAX's function `maker` made `rule`."""
    if not getattr(rule, "__qualname__", "").startswith(f"{maker}.<locals>."):
        return None
    return _bound_rule_site(inspect.getclosurevars(closure).nonlocals.get(variable))


def _jvp_called(call: Call, function: Any) -> Any:
    rule = function.jvp
    site = definition_site(rule) or _enclosed_rule_site(rule, rule, *_private.DEFJVPS)
    return call(self=_copy(function, jvp=_reporting(rule, site))) if site else call()


def _vjp_called(call: Call, function: Any, args: Any, kwargs: Any) -> Any:
    if (rule := function.bwd) is None:
        return call()
    pair = guarded_pair()
    enclosed = _enclosed_rule_site(rule, function.fun, *_private.CUSTOM_GRADIENT)
    site = enclosed or definition_site(rule)
    inspected = (enclosed or _is_the_users(rule)) and not getattr(function, "with_logs", False)
    inputs = _inputs(pair, function, args, kwargs) if inspected else None

    def run(call_rule: Call) -> Any:
        with apart_from_the_caller():
            returned = call_rule()
            if inputs is not None:
                _inspect(pair, function, inputs, returned, site)
        report_rule_site(site)
        return returned

    bwd = _private.wrapped(rule, lambda call_rule: _with_reports_marked(lambda: run(call_rule)))
    return call(self=_copy(function, bwd=bwd))


def is_hand_written(function: Any) -> bool:
    """Return whether a `custom_jvp` or `custom_vjp` function has a rule of the user's."""
    if isinstance(function, jax.custom_jvp):
        rule, enclosed = function.jvp, (function.jvp, *_private.DEFJVPS)
    else:
        rule, enclosed = function.bwd, (function.fun, *_private.CUSTOM_GRADIENT)
    return bool(definition_site(rule) or _enclosed_rule_site(rule, *enclosed))


def _copy(function: Any, **changes: Any) -> Any:
    copy = object.__new__(type(function))
    vars(copy).update(vars(function), **changes)
    return copy


def _is_the_users(rule: Any) -> bool:
    """Return False for JAX's own rules, and for ours, which inspect their results themselves."""
    while isinstance(rule, functools.partial):
        rule = rule.func
    module = getattr(rule, "__module__", None) or ""
    return module.partition(".")[0] not in ("gradharness", "jax")


def _with_reports_marked(run: Call) -> Any:
    """Run a rule. In a trace it runs only once, so the program has to carry its reports."""
    if _private.trace_state_clean():
        return run()
    recorder, returned = Recorder(), None
    try:
        with isolated(recorder):
            returned = run()
    finally:
        for event in recorder.events:
            site = Site(event.file, event.line) if event.file and event.line else None
            PendingEvent(event.check, event.operation, site, event.note, True, event.count).record()
        returned = with_reports(returned, [*recorder.rule_reports, *recorder.rule_sites])
    return returned


def _inputs(pair: DevicePair, function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return each differentiable argument by name, as its structure and each leaf's path and info.

    A NumPy array or a number has no gradient that anyone sees, and so no info.
    """
    with suppress(TypeError, ValueError):  # JAX itself goes on to reject such a call.
        args = _private.resolve_kwargs(function.fun, args, kwargs)
    names = positional_names(function.fun)
    names += [f"argument {index}" for index in range(len(names), len(args))]
    inputs = {}
    for index, argument in enumerate(args):
        if index not in function.nondiff_argnums:
            leaves, structure = jax.tree_util.tree_flatten_with_path(argument)
            infos = [(path, isinstance(x, jax.Array) and pair.describe(x)) for path, x in leaves]
            inputs[names[index]] = structure, infos
    return inputs


def _inspect(
    pair: DevicePair, function: Any, inputs: dict[str, Any], returned: Any, site: Site | None
) -> None:
    """Report each cotangent that differs from its input in structure, shape, dtype or device."""
    rule = f"the rule of {getattr(function, '__name__', 'a jax.custom_vjp function')}"

    def refuse(complaint: str, path: str | None = None) -> None:
        report_rule(finding("structure", "backward", f"{rule} {complaint}", site, leaf=path))

    if not isinstance(returned, tuple | list) or len(returned) != len(inputs):
        refuse(
            f"returns {jax.tree.structure(returned)}, not a tuple with one cotangent for each of "
            f"{', '.join(inputs)} (None stands for zero)"
        )
        return
    for (name, (structure, infos)), cotangent in zip(inputs.items(), returned, strict=True):
        template = structure.unflatten([object()] * structure.num_leaves)
        try:  # JAX lets one value, or None, stand for a whole subtree.
            whole = jax.tree.broadcast(cotangent, template, is_leaf=lambda leaf: leaf is None)
        except ValueError:
            refuse(f"returns {jax.tree.structure(cotangent)} for {name}, not {structure}", name)
            continue
        for (path, expected), leaf in zip(infos, structure.flatten_up_to(whole), strict=True):
            if expected and is_inexact(expected.dtype) and (found := _info(pair, leaf, expected)):
                inspect_cotangent(rule, name + jax.tree_util.keystr(path), expected, found, site)


def _info(pair: DevicePair, leaf: Any, expected: ArrayInfo) -> ArrayInfo | None:
    if isinstance(leaf, jax.Array) or is_numpy(leaf):
        return pair.describe(leaf)
    if isinstance(leaf, np.number):
        return ArrayInfo((), str(jax.dtypes.canonicalize_dtype(leaf.dtype)), None)
    return ArrayInfo((), expected.dtype, None) if isinstance(leaf, int | float | complex) else None
