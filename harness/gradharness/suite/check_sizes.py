"""`check_sizes`: shape fuzzing and `scaling` for a function in Python, with no case file."""

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from random import Random
from typing import Any, Literal

from gradharness.api import session
from gradharness.api.check import one_at_a_time, only_a_pass, pose, run_checks
from gradharness.api.check_options import read_checks, read_policy
from gradharness.backends import backend_for
from gradharness.core.findings import introduced
from gradharness.core.results import Finding, FuzzReport, Result
from gradharness.core.source_lines import user_site
from gradharness.hooking.recorder import quiet
from gradharness.report.verdict import newly_failed_checks
from gradharness.run.observe import seeded
from gradharness.run.problem import Problem
from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.plan import Sizes, edge_sizes

_SMALLEST_TOP = 32  # `scaling` needs sizes up to this.


def check_sizes(
    f: Callable[..., Any],
    inputs: Callable[..., Any],
    /,
    dims: Mapping[str, int | range],
    *,
    draws: int = 24,
    loops: Collection[str] = (),
    checks: str | Collection[str] = (),
    skip: str | Collection[str] | Mapping[str, str] = (),
    allow: Mapping[str, int | Literal["any"]] | Literal["any"] | None = None,
    tolerance: Mapping[str, float] | None = None,
    seed: int = 0,
    kwargs: Mapping[str, Any] | None = None,
    device: str = "auto",
    backend: str | None = None,
    reference: Callable[..., Any] | None = None,
    wrt: str | int | Collection[str | int] | None = None,
    host: str | int | Collection[str | int] = (),
    domain: Mapping[str, str] | None = None,
) -> Result:
    """Check `f(*inputs(**sizes))` at many sizes, and that its number of operations does not grow.

    It returns and raises as `check` does, and takes its other keywords. A failure is shrunk to the
    smallest sizes that show it.

    Args:
        inputs: makes f's arguments, one array or a tuple, from a size for each dim.
        dims: for each dim a size to start from, or the range of sizes that f accepts.
        draws: how many further sizes to try, edge cases first; 0 for `scaling` alone.
        loops: the dims that f may loop over.
    """
    __tracebackhide__ = True
    started, site, asked = time.perf_counter(), user_site(), read_checks(checks)
    policy, (example, spans) = read_policy(asked, skip, allow, tolerance, seed), _read(dims, loops)
    if not callable(inputs) or not isinstance(draws, int) or draws < 0:
        raise TypeError(
            "check_sizes takes a function that makes the inputs, and draws of 0 or more"
        )

    def named(sizes: Sizes) -> dict[str, int]:
        return dict(zip(dims, sizes, strict=True))

    def problem_at(sizes: Mapping[str, int]) -> Problem:
        args = _made(inputs, sizes, seed)
        return pose(f, args, kwargs or {}, policy, device, backend, reference, wrt, host, domain)[1]

    @functools.cache
    def result_at(sizes: Sizes) -> Result:
        problem = problem_at(named(sizes))
        return _accepted(run_checks(replace(problem, policy=policy.for_fuzzing())))

    with one_at_a_time:
        scalable = replace(
            problem_at(named(example)),
            dims={dim: span for dim, span in zip(dims, spans, strict=True) if dim not in loops},
            resized=lambda dim, size: problem_at(named(example) | {dim: size}),
        )
        result, tried = run_checks(scalable), list[Sizes]()
        for sizes in (
            () if newly_failed_checks(_accepted(result)) else _plan(example, spans, draws, seed)
        ):
            tried.append(sizes)
            if failed := newly_failed_checks(result_at(sizes)):
                sizes = engine.shrink(
                    sizes,
                    [span[0] for span in spans],
                    lambda at, check=failed[0]: check in newly_failed_checks(result_at(at)),  # type: ignore[misc]
                )
            result = _including(result, result_at(sizes), named(sizes))
            if failed:
                break
    covered = {dim: sorted({sizes[i] for sizes in (example, *tried)}) for i, dim in enumerate(dims)}
    undecided = sum(result_at(sizes).outcome in ("inconclusive", "skipped") for sizes in tried)
    fuzz = FuzzReport(len(tried), covered, undecided=undecided)
    if tried and undecided == len(tried) and result.outcome == "passed":
        result = replace(result, outcome="inconclusive", reason="no draw could be decided")
    return only_a_pass(
        replace(result, fuzz=fuzz, seconds=time.perf_counter() - started), asked, site
    )


def _read(dims: object, loops: Collection[str]) -> tuple[Sizes, list[range]]:
    """Return the first sizes to check, and the range of each dim."""
    if not isinstance(dims, Mapping) or not dims:
        raise TypeError(f'dims maps names to sizes, as in {{"b": 3, "n": range(2, 65)}}: {dims!r}')
    if unknown := [
        name for name in ([loops] if isinstance(loops, str) else loops) if name not in dims
    ]:
        raise ValueError(f"loops names {unknown[0]!r}, but the dims are {', '.join(dims)}")
    example, spans = [], []
    for number, (name, given) in enumerate(dims.items()):
        span = range(1, max(_SMALLEST_TOP, 4 * given) + 1) if type(given) is int else given
        is_range = isinstance(span, range) and span and span.step == 1 and span.start >= 0
        if not is_range or (span is not given and given < 1):
            raise ValueError(
                f"dims gives {name} {given!r}: expected a size, or a range with step 1"
            )
        example.append(min(max(3 + number, span[0]), span[-1]) if span is given else given)
        spans.append(span)
    return tuple(example), spans


def _plan(example: Sizes, spans: Sequence[range], draws: int, seed: int) -> list[Sizes]:
    rng = Random(seed)
    drawn = (tuple(map(rng.choice, spans)) for _ in range(4 * draws))
    distinct = dict.fromkeys([*edge_sizes(spans, example), *drawn])
    return list(islice((sizes for sizes in distinct if sizes != example), draws))


def _made(inputs: Callable[..., Any], sizes: Mapping[str, int], seed: int) -> tuple[Any, ...]:
    """Return f's arguments, with the global generators seeded."""

    def make() -> tuple[Any, ...]:
        try:
            made = inputs(**sizes)
        except Exception as error:
            error.add_note(f"while making the inputs with {_shown(sizes)}")
            raise
        return tuple(made) if type(made) in (tuple, list) else (made,)

    with quiet(), seeded(seed):
        if (host := backend_for(args := make(), "cpu")) is None or host.name != "torch":
            return args
    with quiet(), seeded(seed), host.evaluating(seed, wide=False):  # torch has its own generator.
        return make()


def _accepted(result: Result) -> Result:
    """Mark the accepted findings, however often a draw meets them."""
    current = session.current
    return current.accept(replace(result, kind="fuzz")) if current else result


def _including(result: Result, draw: Result, sizes: Mapping[str, int]) -> Result:
    """Add a draw's findings at the lines that have none yet."""

    def place(found: Finding) -> tuple[object, ...]:
        return found.check, found.file, found.line, found.leaf

    seen = set(map(place, result.findings))
    new = [introduced(f"with {_shown(sizes)},", f) for f in draw.findings if place(f) not in seen]
    if not new:
        return result
    checks = result.checks.copy()
    checks.update((found.check, "failed") for found in new)
    findings = [*result.findings, *new]
    return replace(result, outcome="failed", checks=checks, findings=findings, leaves=draw.leaves)


def _shown(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{dim}={size}" for dim, size in sizes.items())
