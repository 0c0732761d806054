"""Which rules of the user's own primitives ran."""

import functools
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

from jax._src.interpreters import ad

from gradharness.backends.jax.marks import with_rule_site
from gradharness.core.source_lines import Site, definition_site
from gradharness.hooking.patching import patched

Rule = Callable[..., Any]

_TABLES = ("primitive_jvps", "primitive_linearizations", "primitive_transposes", "fancy_transposes")


def patches() -> Iterator[AbstractContextManager[None]]:
    for name in _TABLES:
        yield patched(ad, name, _WatchedTable)


class _WatchedTable(MutableMapping[Any, Rule]):
    """Stands before a table of JAX's. No rule is looked at until used, and new ones are seen."""

    def __init__(self, rules: MutableMapping[Any, Rule]) -> None:
        self._rules = rules

    def __getitem__(self, primitive: Any) -> Rule:
        rule = self._rules[primitive]
        site = _site_of(rule)
        return rule if site is None else functools.partial(_run, rule, site)

    def __setitem__(self, primitive: Any, rule: Rule) -> None:
        self._rules[primitive] = rule

    def __delitem__(self, primitive: Any) -> None:
        del self._rules[primitive]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)


def _run(rule: Rule, site: Site, /, *args: Any, **params: Any) -> Any:
    return with_rule_site(rule(*args, **params), site)


def _site_of(rule: Any) -> Site | None:
    """`ad.defjvp`, `ad.deflinear2` and their kin bind the user's rules to one of JAX's own."""
    if isinstance(rule, functools.partial):
        return _site_of((rule.func, *rule.args))
    if isinstance(rule, tuple):
        return next(filter(None, map(_site_of, rule)), None)
    return definition_site(rule) if callable(rule) else None
