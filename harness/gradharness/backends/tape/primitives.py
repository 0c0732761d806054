"""The three ways to put a function on the tape: by its derivative, by others, or as flat."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from gradharness.backends.tape.graph import Edge, Node
from gradharness.backends.tape.libraries import OWNER, Function, attribute, library_among
from gradharness.backends.tape.namespace import adoption, xp
from gradharness.backends.tape.operations import Operation, current_site
from gradharness.backends.tape.tracer import (
    RULES,
    TAPE,
    Tracer,
    View,
    constant,
    has_edge,
    is_inexact,
    no_rule,
    on_values,
    plain,
)
from gradharness.core.source_lines import Site

F = TypeVar("F", bound=Function)


def primitive(
    forward: Function, *rules: Function | None, variadic: bool = False, view: bool = False
) -> Function:
    """`forward`, with a rule `(g, result, *args, **kwargs)` for each leading argument.

    A rule need not undo broadcasting or promotion. With several results, `g` holds None for the
    unused ones. A `variadic` rule serves every argument, and is first told which. A `view` may
    share the memory of its first argument.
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
        with adoption(None):
            result = forward(*plain(args), **{key: plain(kwargs[key]) for key in kwargs})
        boxed = _record(name, traced, result, args, kwargs) if traced else constant(result)
        if view and isinstance(boxed, Tracer) and xp.may_share_memory(result, plain(args[0])):
            boxed.alias = _view(args[0], lambda x, rest=args[1:]: function(x, *rest, **kwargs))
        return boxed

    return function


def _view(parent: Tracer, step: Function) -> View:
    owner, steps, _ = parent.alias or (parent, (), None)
    return View(owner, (*steps, step), owner.state)


def _record(name: str, rules: dict[int, Any], result: Any, args: Any, kwargs: Any) -> Any:
    several = isinstance(result, tuple)
    results = result if several else (result,)
    if not any(map(is_inexact, results)):
        return result
    if kwargs:
        _check_options(name, next(iter(rules.values())), kwargs)
    edges = {i: args[i].state.edge for i in rules}
    values = [plain(arg) if i in edges else saved(arg) for i, arg in enumerate(args)]
    options = {key: saved(option) for key, option in kwargs.items()}
    with Operation(name) as operation:
        name, site, first = operation.name, current_site(), not operation.steps
        operation.steps += 1

    def pull(cotangents: list[Any], wanted: list[bool], traced: Node | None) -> list[Any]:
        inputs, output = values, result
        if traced:
            inputs = [Tracer(v, edges[i]) if i in edges else v for i, v in enumerate(values)]
            output = attach(traced, result)
        g = cotangents if several else cotangents[0]
        with Operation(f"the gradient of {name}", site, counted=first):
            try:
                return [
                    conform(rule(g, output, *inputs, **options), values[i]) if wants else None
                    for (i, rule), wants in zip(rules.items(), wanted, strict=True)
                ]
            except Exception as error:
                _raise_at(site, error)

    return attach(Node(list(edges.values()), pull, len(results)), result)


def attach(node: Node, result: Any) -> Any:
    """A node's result, or its tuple of results, as tracers."""
    if not isinstance(result, tuple):
        return Tracer(result, Edge(node))
    tracers = [Tracer(r, Edge(node, i)) if is_inexact(r) else r for i, r in enumerate(result)]
    return getattr(result, "_make", tuple)(tracers)


def saved(value: Any) -> Any:
    """A copy of what the tape does not follow, since it may be written to before it is needed."""
    if isinstance(value, list | tuple):
        return type(value)(map(saved, value))
    value = plain(value)
    return value.copy() if OWNER[type(value)] else value


def conform(g: Any, primal: Any) -> Any:
    """A cotangent in its primal's space: broadcasting and promotion are undone."""
    if g is None:
        return None
    if g.shape != primal.shape:
        extra = g.ndim - primal.ndim
        stretched = [extra + i for i, n in enumerate(primal.shape) if n == 1 and extra + i >= 0]
        g = xp.reshape(xp.sum(g, axis=(*range(extra), *stretched)), primal.shape)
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
    """Give functions of `xp` these rules."""
    for name in names.split():
        RULES[name] = primitive(attribute(xp, name), *rules, view=view)


def composite(names: str) -> Callable[[F], F]:
    """Trace functions of `xp`, or with a leading dot methods, by way of other functions."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def flat(names: str) -> None:
    """Functions whose derivative is zero wherever they have one."""
    for name in names.split():
        RULES[name] = functools.partial(_on_values_of, name)


def _on_values_of(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return on_values(attribute(xp, name), *args, **kwargs)
