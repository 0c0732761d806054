"""Registering derivative rules: `differentiable`, `composite` and `zero_derivative`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from gradharness.backends.tape.graph import Edge, Node
from gradharness.backends.tape.libraries import LIBRARY_OF, Function, attribute, library_among
from gradharness.backends.tape.namespace import wrapping_new_arrays, xp
from gradharness.backends.tape.operations import Operation, current_site
from gradharness.backends.tape.tracer import (
    RULES,
    TAPE,
    Tracer,
    View,
    call_on_values,
    constant,
    has_edge,
    is_inexact,
    no_rule,
    plain,
)
from gradharness.core.source_lines import Site

F = TypeVar("F", bound=Function)


def primitive(
    forward: Function, *rules: Function | None, variadic: bool = False, view: bool = False
) -> Function:
    """Make `forward` traceable, with a rule `(g, result, *args, **kwargs)` per leading argument.

    A rule need not undo broadcasting or promotion. With several results, `g` holds None for the
    unused ones. A `variadic` rule serves every argument, and first gets its position. With `view`,
    the result may share the first argument's memory.
    """
    name = forward.__name__

    def rule_for(position: int) -> Function | None:
        if variadic and rules[0]:
            return functools.partial(rules[0], position)
        return rules[position] if position < len(rules) else None

    def function(*args: Any, **kwargs: Any) -> Any:
        if library_among((args, tuple(kwargs.values()))) is not TAPE:
            return forward(*args, **kwargs)
        traced = {i: rule_for(i) for i, arg in enumerate(args) if has_edge(arg)}
        if has_edge(tuple(kwargs.values())) or not all(
            rule and isinstance(args[i], Tracer) for i, rule in traced.items()
        ):
            raise no_rule(f"that argument of {name}")
        with wrapping_new_arrays(None):
            result = forward(*plain(args), **{key: plain(kwargs[key]) for key in kwargs})
        wrapped = _record(name, traced, result, args, kwargs) if traced else constant(result)
        if view and isinstance(wrapped, Tracer) and xp.may_share_memory(result, plain(args[0])):
            wrapped.alias = _view(args[0], lambda x, rest=args[1:]: function(x, *rest, **kwargs))
        return wrapped

    return function


def _view(parent: Tracer, step: Function) -> View:
    owner, steps, _ = parent.alias or (parent, (), None)
    return View(owner, (*steps, step), owner.state)


def _record(name: str, rules: dict[int, Any], result: Any, args: Any, kwargs: Any) -> Any:
    """Add a call's node to the graph, and return its result as tracers."""
    several = isinstance(result, tuple)
    results = result if several else (result,)
    if not any(map(is_inexact, results)):
        return result
    if kwargs:
        _check_options(name, next(iter(rules.values())), kwargs)
    edges = {i: args[i].state.edge for i in rules}
    values = [plain(arg) if i in edges else snapshot(arg) for i, arg in enumerate(args)]
    options = {key: snapshot(option) for key, option in kwargs.items()}
    with Operation(name) as operation:
        name, site, first = operation.name, current_site(), not operation.steps
        operation.steps += 1

    def backward(cotangents: list[Any], wanted: list[bool], traced: Node | None) -> list[Any]:
        inputs, output = values, result
        if traced:
            inputs = [Tracer(v, edges[i]) if i in edges else v for i, v in enumerate(values)]
            output = as_tracers(traced, result)
        g = cotangents if several else cotangents[0]
        with Operation(f"the gradient of {name}", site, counted=first):
            try:
                return [
                    match_primal(rule(g, output, *inputs, **options), values[i]) if wants else None
                    for (i, rule), wants in zip(rules.items(), wanted, strict=True)
                ]
            except Exception as error:
                _raise_at(site, error)

    return as_tracers(Node(list(edges.values()), backward, len(results)), result)


def as_tracers(node: Node, result: Any) -> Any:
    """Wrap a node's result, or its tuple of results, in tracers."""
    if not isinstance(result, tuple):
        return Tracer(result, Edge(node))
    tracers = [Tracer(r, Edge(node, i)) if is_inexact(r) else r for i, r in enumerate(result)]
    return getattr(result, "_make", tuple)(tracers)


def snapshot(value: Any) -> Any:
    """Copy an untraced argument, which may be overwritten before the backward pass needs it."""
    if isinstance(value, list | tuple):
        return type(value)(map(snapshot, value))
    value = plain(value)
    return value.copy() if LIBRARY_OF[type(value)] else value


def match_primal(g: Any, primal: Any) -> Any:
    """Give a cotangent its primal's shape and dtype, undoing broadcasting and promotion."""
    if g is None:
        return None
    if g.shape != primal.shape:
        extra = g.ndim - primal.ndim
        broadcast = [extra + i for i, n in enumerate(primal.shape) if n == 1 and extra + i >= 0]
        g = xp.reshape(xp.sum(g, axis=(*range(extra), *broadcast)), primal.shape)
    if g.dtype != primal.dtype:
        g = xp.astype(g if primal.dtype.kind == "c" else xp.real(g), primal.dtype)
    if isinstance(primal, np.generic) and g.device != "cpu":  # a host scalar met a device array
        g = xp.asarray(g, device="cpu")
    return g


def _check_options(name: str, rule: Function, options: dict[str, Any]) -> None:
    accepted = _parameters(getattr(rule, "func", rule))
    for key in options:
        if key not in accepted and "options" not in accepted:
            raise no_rule(f"{name}(..., {key}=)")


@functools.cache
def _parameters(rule: Function) -> Sequence[str]:
    return list(inspect.signature(rule).parameters)


def _raise_at(site: Site | None, error: Exception) -> NoReturn:
    """Raise through a frame at the forward line, so that the traceback names it."""
    if site is not None:
        code = compile("\n" * (site.line - 1) + "raise error", site.file, "exec")
        exec(code, {"error": error})
    raise error


def differentiable(names: str, *rules: Function | None, view: bool = False) -> None:
    """Register these functions of `xp` as primitives with these rules."""
    for name in names.split():
        RULES[name] = primitive(attribute(xp, name), *rules, view=view)


def composite(names: str) -> Callable[[F], F]:
    """Register a traceable implementation of functions of `xp`. A leading dot names a method."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def zero_derivative(names: str) -> None:
    """Register functions whose derivative is zero wherever it exists."""
    for name in names.split():
        RULES[name] = functools.partial(_call_by_name, name)


def _call_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return call_on_values(attribute(xp, name), *args, **kwargs)
