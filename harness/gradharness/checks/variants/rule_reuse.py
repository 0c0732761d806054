"""Variants that only a hand-written rule can fail: used in part, or used more than once."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gradharness.backends.protocol import Arrays
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.compare import findings
from gradharness.checks.reference.nearby_points import larger_examples
from gradharness.checks.reference.reruns import compare_with_first_run
from gradharness.checks.reference.tangents import compare_tangents, random_tangents
from gradharness.checks.variants.driver import Pair, Variant
from gradharness.core.leaves import Leaf
from gradharness.core.names import CheckName
from gradharness.core.results import Finding
from gradharness.core.trees import reusing_modules
from gradharness.hooking.allocations import Allocations, allocating
from gradharness.oracle.comparison import same_shapes, within
from gradharness.oracle.thresholds import rounding_rtol
from gradharness.run.observe import Fetched, RunFailed, values
from gradharness.run.problem import Function
from gradharness.run.trial import Trial, renamed


def one_leaf_alone(trial: NumericTrial) -> Iterator[Variant]:
    """Differentiate by one leaf at a time. Catches a rule that skips the wrong gradient."""

    def run(alone: Trial) -> list[Pair]:
        failure, whole = alone.outcome, trial.observation
        if (
            isinstance(failure, RunFailed)
            and failure.phase == "forward"
            and trial.backend.needs_differentiation(failure.error)
        ):
            return []  # f itself differentiates by the other leaves.
        right = {path: whole.gradients[path] for path in alone.observation.gradients}
        return [Pair.of(trial, alone.observation, replace(whole, gradients=right))]

    for label, alone in trial.with_frozen_inputs.items():
        yield Variant(label, "with all of them it is", partial(run, alone))


def called_twice(trial: NumericTrial) -> Iterator[Variant]:
    """Call f on two inputs in one graph. Catches a rule that keeps its state outside the graph."""
    subject, count = trial.problem.subject, len(trial.problem.leaves)

    def run(second: Trial) -> list[Pair]:
        calls = {"first": trial, "second": second}
        both = Function(trial.backend, lambda x: [*subject(x[:count]), *subject(x[count:])])
        leaves = [x for role, call in calls.items() for x in renamed(call.problem.leaves, role)]
        given = [c.observation.cotangents.get(path) for c in calls.values() for path in c.outputs]

        def cotangents(_: Sequence[Fetched]) -> list[Leaf | None]:
            pairs = zip(given, both.output_paths, strict=True)
            return [leaf and replace(leaf, path=path) for leaf, path in pairs]

        run = trial.run(cotangents, leaves=leaves, function=both, run_as=both)
        outputs, gradients = (iter(values(part).values()) for part in (run.outputs, run.gradients))
        return [
            Pair(
                call,
                call.observation,
                {path: next(outputs) for path in call.outputs},
                {path: next(gradients) for path in call.observation.gradients},
            )
            for call in calls.values()
        ]

    if trial.tries_rules:
        label, source = "with f called twice in one graph", "in a single call it is"
        yield Variant(f"{label},", source, lambda: run(trial.second_example))
        for larger in larger_examples(trial):
            if _is_repeatable(larger):
                yield Variant(f"{label}, at two sizes,", source, partial(run, larger))


def _is_repeatable(example: Trial) -> bool:
    """Return False if f reads past an array or leaves part of one unwritten, at this size."""
    with suppress(RunFailed), allocating(Allocations()), example.backend.filling_new_memory():
        first, again = values(example.observation.gradients), values(example.run().gradients)
        return same_shapes(again, first) and within(again, first, rounding_rtol(example.epsilon))
    return False


def module_called_twice(trial: NumericTrial) -> Iterator[Variant]:
    """Call the same module twice and backpropagate the first call.

    Catches a rule that saves state on the module. In `called_twice` each call has its own copy.
    """
    subject, count = trial.problem.subject, len(trial.problem.leaves)

    def first_of_two(arrays: Arrays) -> Arrays:
        with reusing_modules():
            outputs = subject(arrays[:count])
            subject(arrays[count:])
        return outputs

    def run() -> list[Pair]:
        second = renamed(trial.second_example.problem.leaves, "second", grad=False)
        leaves = [*trial.problem.leaves, *second]
        return [Pair.of(trial, trial.run(leaves=leaves, run_as=first_of_two))]

    if trial.tries_rules and trial.modules:
        label = "with the module called again before the backward pass,"
        # A module may refuse, as one that updates its buffers in place does.
        yield Variant(label, "after a single call it is", run, must_not_raise=())


def second_backward_pass(trial: NumericTrial) -> Iterator[Variant]:
    """Backpropagate one graph twice, as `jacobian` does. Catches a write to a saved array."""

    def run() -> list[Pair]:
        return [Pair.of(trial, trial.run(run_as=trial.problem.subject, backward_passes=2))]

    def compare(_: CheckName, __: NumericTrial, variant: Variant, pair: Pair) -> Sequence[Finding]:
        outputs, gradients = pair.outputs, pair.gradients
        return compare_with_first_run(trial, lambda: trial.precision, outputs, gradients, label)

    spent = any(w.phase == "backward" and trial.may_write(w) for w in trial.observation.overwritten)
    if trial.tries_rules and not spent:
        label = "in a second backward pass over one graph"
        # A rule may refuse: whoever tries it is told, so nothing is hidden.
        yield Variant(label, "in the first it was", run, must_not_raise=(), compare=compare)


def one_tangent_alone(trial: NumericTrial) -> Iterator[Variant]:
    """Give one leaf a tangent and the others none. A rule must treat that as it does zeros."""
    leaves = trial.problem.leaves

    def variant(path: str) -> Variant:
        tangents = random_tangents(trial.reference, {path})

        def run() -> list[Pair]:
            alone = trial.jvp([*leaves, *(t for t in tangents if t.path == path)], only=path)
            return [Pair(trial, trial.observation, values(alone), {})]

        def compare(check: CheckName, _: NumericTrial, v: Variant, pair: Pair) -> Iterator[Finding]:
            right = values(trial.jvp([*leaves, *tangents]))
            wrong = compare_tangents(
                trial.reference, trial.precision, tangents, pair.outputs, right
            )
            return findings(trial, check, "forward", wrong, f"{v.label} the tangent of", v.source)

        source = "with zeros for the other tangents it is"
        return Variant(f"with only {path} differentiated,", source, run, compare=compare)

    return (variant(leaf.path) for leaf in trial.leaves_tried_alone)
