"""Other ways to run f, none of which may change its result. To add one, add it to the table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.variants import (
    autocast,
    autotuning,
    placement,
    rule_reuse,
    same_call,
    scaled_cotangents,
    training,
    transforms,
)
from gradharness.checks.variants.driver import Variant, try_variants
from gradharness.core.names import CheckName
from gradharness.core.results import Finding, Remark, Report

MakeVariants: TypeAlias = Callable[[NumericTrial], Iterable[Variant]]  # those that apply to a trial

# By the check that reports them.
VARIANTS: dict[CheckName, list[MakeVariants]] = {
    "value": [same_call.undifferentiated],
    "gradient": [
        scaled_cotangents.negated,
        rule_reuse.one_leaf_alone,
        rule_reuse.called_twice,
        rule_reuse.module_called_twice,
        placement.on_host,
        autotuning.other_configurations,
        autotuning.first_launch,
    ],
    "linearity": [scaled_cotangents.scaled, scaled_cotangents.mixed],
    "training": [training.later_steps, training.checkpointed],
    "layout": [same_call.other_layouts],
    "repeatable": [rule_reuse.second_backward_pass],
    "forward_mode": [rule_reuse.one_tangent_alone],
    "compiled": [transforms.compiled],
    "batched": [transforms.batched],
    "autocast": [autocast.under_autocast],
    "second_device": [placement.on_second_device],
}


def check_variants(
    check: CheckName, trial: NumericTrial, *, in_addition: bool = False
) -> Iterator[Report]:
    """Try a check's variants, as the whole check or `in_addition` to what it has verified."""
    trial.require_finished()

    def in_float64(make: MakeVariants, label: str) -> Variant | None:
        variants = (part for whole in make(trial.widened) for part in (whole, *whole.parts))
        return next((variant for variant in variants if variant.label == label), None)

    def paired(make: MakeVariants, variant: Variant) -> Variant:
        parts = [paired(make, part) for part in variant.parts]
        return replace(variant, parts=parts, in_float64=partial(in_float64, make, variant.label))

    variants = (paired(make, variant) for make in VARIANTS[check] for variant in make(trial))
    return try_variants(check, trial, variants, in_addition=in_addition)


def linearity(trial: NumericTrial) -> Iterator[Report]:
    """Check that the gradient is in proportion to the cotangent, at any size."""
    if trial.policy.added_loss:
        yield Remark("linearity", "not_applicable", "an added loss does not follow the cotangent")
    elif trial.policy.quick:
        yield Remark("linearity", "not_applicable", "this does not depend on the draw")
    else:
        yield from _if_the_gradient_stands("linearity", trial)


def in_training(trial: NumericTrial) -> Iterator[Report]:
    """Check that a gradient does not depend on what training did before, nor on checkpointing."""
    if reason := training.why_not(trial):
        yield Remark("training", "not_applicable", reason)
    else:
        yield from _if_the_gradient_stands("training", trial)


def _if_the_gradient_stands(check: CheckName, trial: NumericTrial) -> Iterator[Report]:
    """Try a check's variants, unless they would only repeat that the gradient is wrong."""
    if not trial.has_elements or not trial.gradients_fit(trial.observation):
        yield Remark(check, "not_applicable", "there is no gradient to compare")
        return
    reports = list(check_variants(check, trial, in_addition=True))
    fails = any(isinstance(report, Finding) for report in reports)
    if fails and "gradient" not in trial.policy.skip and trial.gradient_verdict.findings:
        reports = [Remark(check, "skipped", "the gradient is wrong in a plain run already")]
    yield from reports


def layout(trial: NumericTrial) -> Iterator[Report]:
    """Check that the same numbers, laid out otherwise in memory, give the same gradient."""
    if not trial.backend.mutable:
        yield Remark("layout", "not_applicable", f"{trial.backend.name} arrays have no layout")
    elif not trial.layout_changes:
        yield Remark("layout", "not_applicable", "no array has more than one element")
    else:
        yield from check_variants("layout", trial)


def repeatable(trial: NumericTrial) -> Iterable[Report]:
    """Check that two runs agree, and then two backward passes over one graph."""
    return trial.rerun_findings or check_variants("repeatable", trial, in_addition=True)
