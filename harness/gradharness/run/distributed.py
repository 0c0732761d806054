"""Turning a problem into one whose function runs on several ranks."""

from dataclasses import replace

from gradharness.backends.distributed import DISTRIBUTED, engine_of
from gradharness.core.ranks import Ranks
from gradharness.run.problem import Function, Problem


def distributed(problem: Problem, ranks: Ranks) -> Problem:
    """Return the problem on these ranks. A separate reference still takes whole arrays.

    Raises `ValueError` if the placements do not fit the arrays.
    """
    subject, reference, backend = problem.subject, problem.reference, problem.subject.backend
    engine = engine_of(backend)
    ranks.verify_inputs({leaf.path: leaf.value.ndim for leaf in problem.leaves})
    leaves = engine.placed(backend, problem.leaves, ranks)
    call = engine.on_ranks(backend, subject.call, leaves, ranks)
    together = subject if call is subject.call else Function(backend, call, subject.site)
    runs = ranks.count if backend.name == "torch" else 1  # An allowance is for each run of f.
    allow = {guard: count * runs for guard, count in problem.policy.allow.items()}
    if reference is subject:
        reference = together
    elif reference.backend.name in DISTRIBUTED:
        reference = replace(reference, call=engine.on_one_device(reference.call))
    return replace(
        problem,
        subject=together,
        reference=reference,
        leaves=leaves,
        policy=replace(problem.policy, allow=allow),
        ranks=ranks,
        on_ranks=lambda other: distributed(problem, other),
    )
