"""Checking the gradients of numbers, which JAX differentiates as it does arrays.

A number may be a setting that f needs as it is. So the arrays are checked with the numbers left
alone, and the numbers in a run of their own.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from gradharness.api.call_arrays import Call
from gradharness.checks.runner import run
from gradharness.core.results import Result
from gradharness.core.source_lines import Site
from gradharness.hooking.recorder import quiet
from gradharness.run.capture import capture
from gradharness.run.problem import Problem

_MOST_TRIED_ALONE = 16


def with_scalars_checked(
    result: Result,
    problem: Problem,
    call: Call,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    site: Site | None,
) -> Result:
    """Add the gradient of each number that JAX can differentiate. Warn of one that is undecided."""
    if call.backend.name != "jax" or result.checks.get("gradient") != "passed":
        return result
    from gradharness.backends.jax.scalars import with_scalars_as_arrays

    with quiet():
        whole = Call.of(call.backend, call.f, with_scalars_as_arrays(args), kwargs)
        given = {leaf.path: leaf for leaf in problem.leaves}
        leaves = [given.get(leaf.path, leaf) for leaf in capture(whole.arrays, call.backend)]
    if not (paths := [leaf.path for leaf in leaves if leaf.path not in given]):
        return result
    function, numbers = whole.function(), _numbers(whole, paths)

    def check_only(chosen: Sequence[str]) -> Result:
        kept = [leaf.path in given or leaf.path in chosen for leaf in leaves]

        def with_the_rest(arrays: Sequence[Any]) -> Any:
            new, pairs = iter(arrays), zip(leaves, kept, strict=True)
            return function.call([next(new) if keep else numbers[x.path] for x, keep in pairs])

        f = replace(function, call=with_the_rest)
        varying = [replace(x, grad=x.path in chosen) for x in compress(leaves, kept)]
        return run(Problem(f, f, varying, problem.policy), {"gradient"})

    runs = {tuple(paths): check_only(paths)}
    if len(paths) > 1 and runs[tuple(paths)].checks.get("gradient") not in ("passed", "failed"):
        runs = {(path,): check_only([path]) for path in paths[:_MOST_TRIED_ALONE]}
    undecided = [path for path in paths if not any(path in chosen for chosen in runs)]
    for chosen, own in runs.items():
        status = own.checks.get("gradient")
        if status in ("passed", "failed"):
            result = _including(result, own, chosen)
        elif status == "inconclusive":  # If f raised, it needs the number as it is.
            undecided += chosen
    if undecided:
        message = (
            f"the gradient of {', '.join(undecided)} could not be verified, though JAX would "
            "differentiate it: if it is a setting, name the other arguments with wrt=[...]"
        )
        warnings.warn_explicit(message, UserWarning, *(site or ("<unknown>", 0)))
    return result


def _numbers(whole: Call, paths: Sequence[str]) -> dict[str, Any]:
    arrays = dict(zip(whole.arrays.paths, whole.arrays.arrays, strict=True))
    with quiet():
        return {path: whole.backend.fetch(arrays[path]).item() for path in paths}


def _including(result: Result, own: Result, paths: Sequence[str]) -> Result:
    result = replace(result, leaves=[*result.leaves, *(x for x in own.leaves if x.path in paths)])
    if not own.findings:
        return result
    checks = result.checks.copy()
    checks["gradient"] = "failed"
    return replace(result, outcome="failed", checks=checks, findings=result.findings + own.findings)
