"""Variants of one plain call: undifferentiated, or in other layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.variants.driver import Pair, Variant, compare_runs
from gradharness.core.names import CheckName
from gradharness.core.results import Report
from gradharness.run.cotangents import CONSTANT
from gradharness.run.layouts import LayoutChange
from gradharness.run.observe import Fetched, values


def undifferentiated(trial: NumericTrial) -> Iterator[Variant]:
    """Run f for inference. Catches a rule whose own forward pass differs from f."""
    outputs: list[Fetched] = []

    def run() -> list[Pair]:
        inferred = trial.infer()
        # For inference f may return more, such as a cache.
        outputs.extend([y for y in inferred if y.path in trial.outputs] or inferred)
        return [Pair(trial, replace(trial.observation, gradients={}), values(outputs), {})]

    def compare(
        check: CheckName, _: NumericTrial, variant: Variant, pair: Pair
    ) -> Iterator[Report]:
        found, right = _types(outputs), _types(pair.plain.outputs)
        if found == right or trial.is_random:
            yield from compare_runs(check, trial, variant, pair)
        else:
            message = f"{variant.label} f returns {found}, but otherwise {right}"
            yield trial.finding(check, "forward", message)

    if not trial.policy.quick:
        label = "when it is not differentiated,"
        yield Variant(label, "under differentiation it is", run, compare=compare)


def _types(outputs: Sequence[Fetched]) -> str:
    return ", ".join(sorted(f"{y.path} as {y.info.dtype}{list(y.info.shape)}" for y in outputs))


def other_layouts(trial: NumericTrial) -> Iterator[Variant]:
    """Lay the inputs and cotangents out otherwise. Catches code that assumes contiguous memory."""

    def variant(change: LayoutChange) -> Variant:
        def run() -> list[Pair]:
            broadcast = change.cotangent == "broadcast"  # Only equal values can share memory.
            plain = trial.run_with(CONSTANT) if broadcast else trial.observation
            return [Pair.of(trial, trial.run_in_layout(change, plain), plain)]

        halves = [change._replace(inputs=None), change._replace(cotangent=None)]
        parts = list(map(variant, halves)) if all(change) else []
        # f may refuse a layout of its inputs, as its caller can choose another. Nobody chooses the
        # layout of a cotangent.
        return Variant(f"with {change},", "as given it is", run, ("backward",), parts=parts)

    # A rule that writes to its cotangent cannot take a broadcast one, and `mutation` says why.
    written = any(write.role == "cotangent" for write in trial.observation.overwritten)
    for change in trial.layout_changes:
        if not (written and change.cotangent == "broadcast"):
            yield variant(change)
