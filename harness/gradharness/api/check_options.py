"""Validating the keywords of `check`, with errors that say what was expected."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, get_args

from gradharness.core.dtypes import is_inexact
from gradharness.core.leaves import Leaf
from gradharness.core.names import CHECK_NAMES, DEVICE_CHOICES, OPT_IN, CheckName, Domain, lies_in
from gradharness.oracle.coordinates import is_symmetric
from gradharness.oracle.thresholds import Tolerance
from gradharness.run.allowances import read_allowances
from gradharness.run.problem import Policy


def read_checks(checks: object) -> list[CheckName]:
    return _names("checks", checks, CHECK_NAMES)


def read_policy(
    asked: Sequence[CheckName], skip: object, allow: object, tolerance: object, seed: object
) -> Policy:
    if not isinstance(seed, Integral) or isinstance(seed, bool) or int(seed) < 0:
        raise ValueError(f"seed must be a whole number, 0 or more: {seed!r}")
    stops = 0
    if isinstance(allow, Mapping):
        allow = dict(allow)
        stops = allow.pop("stop_gradient", 0)
    return Policy(
        stop_gradients=_read_count("stop_gradient", stops),
        checks=frozenset(name for name in OPT_IN if name in asked),
        skip=_read_skip(skip),
        allow=read_allowances(allow),
        tolerance=_read_tolerance(tolerance),
        seed=int(seed),
    )


def _read_count(name: str, count: object) -> float:
    if count == "any":
        return math.inf
    if not isinstance(count, int) or isinstance(count, bool) or count < 0:
        raise ValueError(f'allow gives {name} {count!r}: expected a count or "any"')
    return count


def _names(keyword: str, given: object, known: Sequence[str] | None = None) -> list[Any]:
    if given is None or isinstance(given, str):
        given = [] if given is None else [given]
    names = list(given) if isinstance(given, Iterable) else [given]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{keyword} takes a name or a list of names: {given!r}")
        if known is not None and name not in known:
            expected = OPT_IN if keyword == "checks" else known
            raise ValueError(f"{keyword} names {name!r}: expected one of {', '.join(expected)}")
    return names


def _read_skip(skip: object) -> dict[CheckName, str]:
    names = _names("skip", skip, CHECK_NAMES)
    if "error" in names:
        raise ValueError("skip names 'error', but code that raises cannot be checked")
    reasons = skip if isinstance(skip, Mapping) else {}
    return {name: str(reasons.get(name) or "skipped by the caller") for name in names}


def _read_tolerance(tolerance: object) -> Tolerance:
    if tolerance is None:
        return Tolerance()
    if not isinstance(tolerance, Mapping):
        raise TypeError(f'tolerance is a mapping, as in {{"rtol": 1e-4, "atol": 0}}: {tolerance!r}')
    for name in _names("tolerance", tolerance, ("rtol", "atol")):
        bound = tolerance[name]
        number = isinstance(bound, Real) and not isinstance(bound, bool)
        if not number or not 0 <= float(bound) < math.inf:
            raise ValueError(f"tolerance gives {name} {bound!r}: expected a number, 0 or more")
    return Tolerance(**{name: float(bound) for name, bound in tolerance.items()})


def read_device(device: object) -> str:
    """Return the device's name. A framework's own handle will do, if it prints as a name."""
    if str(device) not in DEVICE_CHOICES:
        raise ValueError(
            f"unknown device {str(device)!r}: expected one of {', '.join(DEVICE_CHOICES)}"
        )
    return str(device)


def by_name(keyword: str, given: object, names: Sequence[str]) -> object:
    """Replace each position among the arguments by that argument's name."""
    if isinstance(given, list | tuple | set | range):
        return [by_name(keyword, one, names) for one in given]
    if not isinstance(given, int) or isinstance(given, bool):
        return given
    if not -len(names) <= given < len(names):
        raise ValueError(f"{keyword} names argument {given}, but f was given {len(names)}")
    return names[given]


def with_respect_to(wrt: object, leaves: Sequence[Leaf]) -> list[Leaf]:
    """Differentiate only the leaves that `wrt` names, or that lie in a container that it names.

    A frozen parameter is differentiated only if it is named itself.
    """
    names = _names("wrt", wrt)
    chosen = _paths("wrt", names, leaves)
    named = {x.path for x in leaves if x.path in names and is_inexact(x.dtype) and not x.state}
    return [replace(x, grad=x.path in named or (x.grad and x.path in chosen)) for x in leaves]


def kept_on_host(host: object, leaves: Sequence[Leaf]) -> list[Leaf]:
    chosen = _paths("host", host, leaves)
    return [replace(leaf, place="host") if leaf.path in chosen else leaf for leaf in leaves]


def read_writes(writes: object, leaves: Sequence[Leaf]) -> frozenset[str]:
    names = set(_names("writes", writes))
    return frozenset(names & {"cotangent"} | _paths("writes", names - {"cotangent"}, leaves))


def _paths(keyword: str, given: object, leaves: Sequence[Leaf]) -> set[str]:
    return {
        leaf.path
        for name in _names(keyword, given)
        for leaf in _leaves_named(keyword, name, leaves)
    }


def with_domains(domains: object, leaves: Sequence[Leaf]) -> list[Leaf]:
    if not isinstance(domains, Mapping):
        raise TypeError(f'domain maps arguments to domains, as in {{"a": "spd"}}: {domains!r}')
    _names("domain", list(domains.values()), get_args(Domain))
    given = {
        x.path: domains[name] for name in domains for x in _leaves_named("domain", name, leaves)
    }
    for leaf in leaves:
        if leaf.path in given and not _lies_in(leaf, given[leaf.path]):
            raise ValueError(f"domain calls {leaf.path} {given[leaf.path]}, which it is not")
    return [replace(leaf, domain=given.get(leaf.path)) for leaf in leaves]


def _lies_in(leaf: Leaf, domain: Domain) -> bool:
    matrix = leaf.value
    if matrix.ndim < 2 or domain in ("lower", "upper"):
        return matrix.ndim >= 2  # The other triangle is held as it is, whatever it holds.
    return is_symmetric(matrix, conjugate=False) or is_symmetric(matrix, conjugate=True)


def _leaves_named(keyword: str, name: str, leaves: Sequence[Leaf]) -> list[Leaf]:
    found = [x for x in leaves if lies_in(x.path, name)]
    if not found:
        paths = ", ".join(leaf.path for leaf in leaves[:20])
        raise ValueError(f"{keyword} names {name!r}, but the arrays are {paths}")
    return found
