"""Variants that use f as a training loop does. They catch what a module or a rule keeps."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import cast, get_args

from gradharness.backends.training import Mode, Trains
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.variants.driver import Pair, Variant
from gradharness.core.errors import Unsupported
from gradharness.oracle.comparison import all_finite, identical, same_shapes, within
from gradharness.oracle.rounding import Values
from gradharness.oracle.thresholds import rounding_rtol
from gradharness.run.loop import Loop
from gradharness.run.observe import RunFailed, values


def why_not(trial: NumericTrial) -> str | None:
    """Return why these variants do not apply, if they do not."""
    trial.require_finished()
    if not isinstance(trial.backend, Trains):
        return f"{trial.backend.name} keeps no graph between steps"
    if trial.policy.quick:
        return "this does not depend on the draw"
    if not (trial.modules or trial.ran_rules):
        return "f has no module and no hand-written rule"
    if trial.problem.ranks:
        return "f runs on several ranks"
    return "f writes to its arguments" if trial.observation.overwritten else None


def later_steps(trial: NumericTrial) -> Iterator[Variant]:
    cotangents, leaves = trial.observation.cotangents, trial.problem.leaves

    def after_update(loop: Loop) -> Values | None:
        try:
            loop.update([x.holding(x.value * 0.875) if x.grad else x for x in leaves])
            loop.step(cotangents)
        except RunFailed:
            return None  # f is not defined there.
        is_stateful = loop.has_changed_buffers()
        loop.update(leaves)
        outputs = loop.step(cotangents)
        # Running statistics remember the other parameters, and may show in the value.
        return None if is_stateful and not identical(outputs, trial.outputs) else outputs

    def accumulated(loop: Loop) -> Values:
        loop.step({path: leaf.holding(0 * leaf.value) for path, leaf in cotangents.items()})
        return loop.step(cotangents)

    def after_evaluation(mode: Mode, loop: Loop) -> Values | None:
        try:
            loop.evaluate(mode)
        except RunFailed:
            return None  # `value` reports that, unless f needs a graph.
        return loop.step(cotangents)

    yield _variant(trial, "in a second training step, after an update,", after_update)
    finite = all(all_finite(values(run.gradients)) for _, run in trial.runs_by_cotangent())
    if trial.ran_rules and finite and not trial.policy.added_loss:
        yield _variant(
            trial, "added to the gradient of an earlier step, which is zero,", accumulated
        )
    for mode in get_args(Mode):
        yield _variant(trial, f"after an evaluation under {mode},", partial(after_evaluation, mode))


def checkpointed(trial: NumericTrial) -> Iterator[Variant]:
    backend, subject = cast(Trains, trial.backend), trial.problem.subject
    cotangents = trial.observation.cotangents

    def is_unaffected(reentrant: bool) -> bool:
        f = backend.checkpointed(subject, reentrant=reentrant, imitated=True)
        with suppress(RunFailed), trial.training_loop() as loop:
            return _is_as_in_the_first_run(trial, loop.step(cotangents, f), loop.gradients())
        return False

    def run(reentrant: bool, loop: Loop) -> Values | None:
        f = backend.checkpointed(subject, reentrant=reentrant, imitated=False)
        try:
            return loop.step(cotangents, f)
        except RunFailed as failure:
            if failure.phase == "forward":
                return None  # f refuses at once, as one that needs its graph there does.
            raise

    for reentrant, kind in [(False, "activation"), (True, "reentrant")]:
        if trial.ran_rules and not is_unaffected(reentrant):
            yield _variant(trial, f"under {kind} checkpointing,", partial(run, reentrant))


def _is_as_in_the_first_run(trial: NumericTrial, outputs: Values, gradients: Values) -> bool:
    first = values(trial.observation.gradients)
    return identical(outputs, trial.outputs) and identical(gradients, first)


def _variant(trial: NumericTrial, label: str, steps: Callable[[Loop], Values | None]) -> Variant:
    """Make a variant of steps that return the last one's outputs, or None to be left out."""

    def run() -> list[Pair]:
        try:
            with trial.training_loop() as loop:
                outputs, gradients = steps(loop), loop.gradients()
        except RunFailed:
            _require_no_memory(trial)
            raise
        if outputs is None:
            return []
        if not _is_as_in_the_first_run(trial, outputs, gradients):
            _require_no_memory(trial)
        return [Pair(trial, trial.observation, outputs, gradients)]

    return Variant(label, "in a first, plain step it is", run)


def _require_no_memory(trial: NumericTrial) -> None:
    """Raise `Unsupported` if a second call gives another value anyway, as a counter makes it."""

    def forgets() -> bool:
        with suppress(RunFailed), trial.training_loop() as loop:
            loop.outputs()
            is_stateful = loop.has_changed_buffers()
            loop.update(trial.problem.leaves)
            if is_stateful:  # A later norm can hide a buffer's effect on the value alone.
                return identical(loop.outputs(), trial.outputs)
            return _has_same_value(trial, loop.outputs())
        return False

    if not trial.cached("forgets its calls", forgets):
        raise Unsupported("its value changes from call to call")


def _has_same_value(trial: NumericTrial, outputs: Values) -> bool:
    rtol = rounding_rtol(max(trial.epsilon, trial.cast_epsilon))
    return same_shapes(outputs, trial.outputs) and within(outputs, trial.outputs, rtol)
