"""Catching a bug that the example does not show, at the sizes and values that fuzzing draws."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from gradharness.backends.protocol import Backend
from gradharness.cases.build.problem import ProblemBuilder
from gradharness.cases.build.undo_bug_patches import patches_undone
from gradharness.cases.schema.case import Case
from gradharness.core.names import CheckName
from gradharness.core.results import Result
from gradharness.suite.fuzz.plan import plan
from gradharness.suite.fuzz.run_draw import blames_code, run_draw
from gradharness.suite.fuzz.space import Space
from gradharness.suite.settings import Settings

_SHARE_OF_TIMEOUT = 0.5


def caught_on_a_draw(
    case: Case,
    bug: str,
    backend: Backend,
    settings: Settings,
    catching: Callable[[Result], set[CheckName]],
) -> Result | None:
    """Return the result of the first draw that fails with the bug and passes without it."""
    deadline, checks = time.monotonic() + _SHARE_OF_TIMEOUT * case.timeout, case.bugs[bug].caught_by
    clean = ProblemBuilder(case, backend, seed=settings.seed)
    space = Space(case, clean.used_dims, has_layouts=backend.mutable)
    subject = clean.problem(case, scalable=False).subject
    budget = settings.fuzz or case.fuzz.examples
    draws = plan(space, clean.seed, budget, compiles=subject.staged is not subject)
    variants = map(space.variant, takewhile(lambda _: time.monotonic() < deadline, draws))

    def next_failure() -> tuple[Case, Result] | None:
        with patches_undone(
            lambda: ProblemBuilder(case, backend, seed=clean.seed, bug=bug)
        ) as bugged:
            results = ((variant, run_draw(bugged, variant, checks)) for variant in variants)
            return next(
                (pair for pair in results if blames_code(pair[1]) and catching(pair[1])), None
            )

    for variant, result in iter(next_failure, None):
        without = run_draw(clean, variant, checks)
        decided = {c for c in checks if without.checks.get(c) in ("passed", "failed")}
        if caught := (catching(result) - catching(without)) & decided:
            sizes = ", ".join(f"{dim}={variant.sizes[dim]}" for dim in clean.used_dims)
            reason = f"caught by {', '.join(sorted(caught))}, on a draw{sizes and ' with '}{sizes}"
            return replace(result, outcome="passed", reason=reason)
    return None
