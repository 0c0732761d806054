"""Other ways that a caller may use a hand-written rule, none of which may change its gradient."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradharness.backends.protocol import Arrays
from gradharness.checks.errors import raised_under
from gradharness.checks.repeatable import unrepeatable
from gradharness.checks.shared.branches import with_frozen_inputs
from gradharness.checks.shared.derived import renamed
from gradharness.checks.shared.nearby import unlike
from gradharness.checks.shared.runs import own_outputs, tries_rules, values
from gradharness.checks.shared.variants import departures
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.results import Finding, Remark
from gradharness.core.trees import reusing_modules
from gradharness.run import cotangents
from gradharness.run.observe import Fetched, RunFailed, observe
from gradharness.run.problem import Function
from gradharness.run.trial import Trial


def in_other_uses(trial: Trial) -> list[Finding]:
    if not tries_rules(trial):
        return []
    alone = (_alone(trial, *branch) for branch in with_frozen_inputs(trial).items())
    for reports in (*alone, _twice(trial), _with_one_module(trial)):
        if found := [report for report in reports if isinstance(report, Finding)]:
            return [] if unrepeatable(trial) else found
    return []


def _alone(trial: Trial, how: str, branch: Trial) -> Iterator[Finding | Remark]:
    """A rule may skip the gradients that nobody needs, and skip the wrong ones."""
    run, whole = branch.outcome, trial.observation
    if isinstance(run, RunFailed):
        # In the forward pass, f may differentiate by the other leaves.
        if run.phase == "backward" or not trial.backend.needs_differentiation(run.error):
            yield raised_under("gradient", how, run, trial)
        return
    plain = replace(whole, gradients={path: whole.gradients[path] for path in run.gradients})
    results = values(run.outputs), values(run.gradients)
    yield from departures(trial, "gradient", plain, *results, how, "with all of them")


def _twice(trial: Trial) -> Iterator[Finding | Remark]:
    """A rule may keep what it saves, or what it returns, where its next call overwrites that."""
    subject, count = trial.problem.subject, len(trial.problem.leaves)
    calls = {"first": trial, "second": unlike(trial)}
    both = Function(trial.backend, lambda x: [*subject(x[:count]), *subject(x[count:])])
    leaves = [x for role, call in calls.items() for x in renamed(call.problem.leaves, role)]
    seeds = [
        call.observation.cotangents.get(y) for call in calls.values() for y in own_outputs(call)
    ]

    def make(_: Sequence[Fetched]) -> list[Leaf | None]:
        pairs = zip(seeds, both.output_paths, strict=True)
        return [seed and replace(seed, path=path) for seed, path in pairs]

    how = "with f called twice in one graph,"
    try:
        run = observe(both, leaves, make, trial.problem.policy.seed, run_as=both, writes=False)
    except RunFailed as failure:
        yield raised_under("gradient", how, failure, trial)
        return
    except Unsupported:
        return
    outputs, gradients = (iter(values(part).values()) for part in (run.outputs, run.gradients))
    for call in calls.values():
        plain = call.observation
        own = {y.path: next(outputs) for y in plain.outputs}
        pulled = {path: next(gradients) for path in plain.gradients}
        yield from departures(call, "gradient", plain, own, pulled, how, "in a single call")


def _with_one_module(trial: Trial) -> Iterator[Finding | Remark]:
    """Or on its module, of which each of those calls had a copy. Here the second is thrown away."""
    problem, plain = trial.problem, trial.observation
    subject, seed, count = problem.subject, problem.policy.seed, len(problem.leaves)

    def first_of_two(arrays: Arrays) -> Arrays:
        with reusing_modules() as modules:
            outputs = subject(arrays[:count])
            if not modules:
                raise Unsupported("f has no module")
            subject(arrays[count:])
        return outputs

    leaves = [
        *problem.leaves,
        *renamed(unlike(trial).problem.leaves, "second", grad=False),
    ]
    make = cotangents.signed(seed)
    try:
        run = observe(subject, leaves, make, seed, run_as=first_of_two, writes=False)
    except (RunFailed, Unsupported):
        return  # A module may well refuse, as one that updates its buffers in place does.
    how = "with the module called again before the backward pass,"
    results = values(run.outputs), values(run.gradients)
    yield from departures(trial, "gradient", plain, *results, how, "after a single call")
