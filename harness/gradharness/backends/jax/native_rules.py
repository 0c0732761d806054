"""Which of the user's rules ran, and what a `jax.custom_vjp`'s returns before JAX tidies it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src import api_util, core, source_info_util

from gradharness.backends.jax import primitive_rules
from gradharness.backends.jax.devices import Sides, is_numpy, watched_sides
from gradharness.backends.jax.marks import PERMIT, Sighting, with_reports, with_rule_site
from gradharness.core.dtypes import is_inexact
from gradharness.core.findings import finding
from gradharness.core.results import ArrayInfo
from gradharness.core.source_lines import Site, definition_site
from gradharness.hooking.cotangent_match import inspect_cotangent
from gradharness.hooking.patching import SharedPatch, patched
from gradharness.hooking.recorder import Recorder, isolated, report_rule, report_rule_site

watching_rules = SharedPatch(
    lambda: [
        patched(jax.custom_jvp, "__call__", _jvp_called),
        patched(jax.custom_vjp, "__call__", _vjp_called),
        *primitive_rules.patches(),
    ]
)


def _jvp_called(original: Callable[..., Any]) -> Callable[..., Any]:
    def hook(function: Any, *args: Any, **kwargs: Any) -> Any:
        rule = function.jvp
        site = definition_site(rule) or _defjvps_site(rule)
        if site is None:
            return original(function, *args, **kwargs)

        @functools.wraps(rule)
        def watched(*given: Any) -> Any:
            return with_rule_site(rule(*given), site)

        return original(_twin(function, jvp=watched), *args, **kwargs)

    return hook


def _vjp_called(original: Callable[..., Any]) -> Callable[..., Any]:
    def hook(function: Any, *args: Any, **kwargs: Any) -> Any:
        rule = function.bwd
        if rule is None:
            return original(function, *args, **kwargs)
        sides = watched_sides()
        wrapped = _custom_gradient_site(rule, function.fun)
        site = wrapped or definition_site(rule)
        inspected = (wrapped or _is_the_users(rule)) and not getattr(function, "with_logs", False)
        inputs = _inputs(sides, function, args, kwargs) if inspected else None

        @functools.wraps(rule)
        def watched(*given: Any) -> Any:
            with _own_lines():
                returned = rule(*given)
                if inputs is not None:
                    _inspect(sides, function, inputs, returned, site)
            report_rule_site(site)
            return returned

        bwd = functools.wraps(rule)(functools.partial(_with_reports_marked, watched))
        return original(_twin(function, bwd=bwd), *args, **kwargs)

    return hook


def _twin(function: Any, **changes: Any) -> Any:
    twin = object.__new__(type(function))
    vars(twin).update(vars(function), **changes)
    return twin


def _defjvps_site(rule: Any) -> Site | None:
    """`defjvps` wraps the user's rules, one for each argument, in one of its own."""
    if not _is_made_by(rule, "custom_jvp.defjvps"):
        return None
    rules = inspect.getclosurevars(rule).nonlocals.get("jvps", ())
    return next(filter(None, map(definition_site, rules)), None)


def _custom_gradient_site(rule: Any, forward: Any) -> Site | None:
    """`jax.custom_gradient` wraps the user's one function in a forward and a rule of its own."""
    if not _is_made_by(rule, "custom_gradient"):
        return None
    return definition_site(inspect.getclosurevars(forward).nonlocals.get("fun"))


def _is_made_by(rule: Any, maker: str) -> bool:
    return getattr(rule, "__qualname__", "").startswith(f"{maker}.<locals>.")


def _is_the_users(rule: Any) -> bool:
    """Our own rules inspect themselves, and JAX's are its own affair."""
    while isinstance(rule, functools.partial):
        rule = rule.func
    module = getattr(rule, "__module__", None) or ""
    return module.partition(".")[0] not in ("gradharness", "jax")


@contextmanager
def _own_lines() -> Iterator[None]:
    """JAX credits a rule's operations to the forward call, along with any permit around that."""
    state = source_info_util._source_info_context
    outer = state.context
    names = tuple(entry for entry in outer.name_stack.stack if entry.name != PERMIT)
    state.context = source_info_util.SourceInfo(None, source_info_util.NameStack(names))
    try:
        yield
    finally:
        state.context = outer


def _with_reports_marked(rule: Callable[..., Any], *given: Any) -> Any:
    """A rule that is being compiled runs only once, so the program has to carry its reports."""
    if core.trace_state_clean():
        return rule(*given)
    recorder = Recorder()
    try:
        with isolated(recorder):
            returned = rule(*given)
    finally:
        for event in recorder.events:
            site = Site(event.file, event.line) if event.file and event.line else None
            Sighting(event.check, event.operation, site, event.note, True, event.count).tell()
        for report in recorder.rule_reports:
            report_rule(report)
        for site in recorder.rule_sites:
            report_rule_site(site)
    return with_reports(returned, [*recorder.rule_reports, *recorder.rule_sites])


def _inputs(sides: Sides, function: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The differentiable arguments by name, as their structure and their leaves' spaces."""
    try:
        args = api_util.resolve_kwargs(function.fun, args, kwargs)
        parameters = list(inspect.signature(function.fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {index}" for index in range(len(names), len(args))]
    return {
        names[index]: _spaces(sides, argument)
        for index, argument in enumerate(args)
        if index not in function.nondiff_argnums
    }


def _spaces(sides: Sides, tree: Any) -> tuple[Any, list[tuple[str, ArrayInfo | None]]]:
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree)
    # A NumPy argument or a number has no gradient that anyone sees.
    return structure, [
        (jax.tree_util.keystr(path), sides.describe(x) if isinstance(x, jax.Array) else None)
        for path, x in pairs
    ]


def _inspect(
    sides: Sides, function: Any, inputs: dict[str, Any], returned: Any, site: Site | None
) -> None:
    rule = f"the rule of {getattr(function, '__name__', 'a jax.custom_vjp function')}"

    def refuse(complaint: str, path: str | None = None) -> None:
        report_rule(finding("structure", "backward", f"{rule} {complaint}", site, leaf=path))

    if not isinstance(returned, tuple | list) or len(returned) != len(inputs):
        refuse(
            f"returns {jax.tree.structure(returned)}, not a tuple with one cotangent for each of "
            f"{', '.join(inputs)} (None stands for zero)"
        )
        return
    for (name, (structure, spaces)), cotangent in zip(inputs.items(), returned, strict=True):
        try:
            leaves = _leaves_like(structure, cotangent)
        except ValueError:
            refuse(f"returns {jax.tree.structure(cotangent)} for {name}, not {structure}", name)
            continue
        for (path, expected), leaf in zip(spaces, leaves, strict=True):
            if expected and is_inexact(expected.dtype) and (found := _space(sides, leaf, expected)):
                inspect_cotangent(rule, name + path, expected, found, site)


def _leaves_like(structure: Any, cotangent: Any) -> list[Any]:
    """One for each leaf of `structure`: JAX lets one value, or None, stand for a whole subtree."""
    leaves: list[Any] = []
    jax.tree.map(
        lambda leaf, subtree: leaves.extend([leaf] * len(jax.tree.leaves(subtree))),
        cotangent,
        structure.unflatten([object()] * structure.num_leaves),
        is_leaf=lambda leaf: leaf is None,
    )
    return leaves


def _space(sides: Sides, leaf: Any, expected: ArrayInfo) -> ArrayInfo | None:
    if isinstance(leaf, jax.Array) or is_numpy(leaf):
        return sides.describe(leaf)
    if isinstance(leaf, np.number):
        return ArrayInfo((), str(jax.dtypes.canonicalize_dtype(leaf.dtype)), None)
    return ArrayInfo((), expected.dtype, None) if isinstance(leaf, int | float | complex) else None
