"""`layout`: the same numbers, laid out otherwise in memory, give the same gradient."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from gradharness.checks.errors import raised_under
from gradharness.checks.repeatable import reproductions, unrepeatable
from gradharness.checks.shared.blame import blame_rule
from gradharness.checks.shared.runs import identical, pull_back, pulled, values
from gradharness.checks.shared.variants import departures
from gradharness.core.dtypes import is_complex
from gradharness.core.leaves import ALIGNED, PLAIN_VIEW, Leaf, View
from gradharness.core.names import Layout
from gradharness.core.results import Finding, Remark
from gradharness.run import cotangents
from gradharness.run.observe import RunFailed
from gradharness.run.trial import Trial

_Form: TypeAlias = Literal[Layout, "sliced", "conjugated"]

_IN_WORDS: dict[_Form, str] = {
    "sliced": "{} at a storage offset",
    "conjugated": "{} under the conjugate bit",
}


class _Variant(NamedTuple):
    inputs: _Form | None  # None: as they are
    cotangent: _Form | None
    constant: bool = False


def layout(trial: Trial) -> Iterator[Finding | Remark]:
    if not trial.backend.mutable:
        yield Remark("layout", "not_applicable", f"{trial.backend.name} arrays have no layout")
        return
    variants = list(_variants(trial))
    if not variants:
        yield Remark("layout", "not_applicable", "no array has more than one element")
        return
    compared, excuses = False, []
    for variant in variants:
        reports = _try(trial, variant)
        if reports and variant.inputs and variant.cotangent:  # Which of the two is it?
            alone = _try(trial, variant._replace(inputs=None))
            compared |= not alone
            reports = alone or _try(trial, variant._replace(cotangent=None)) or reports
        if found := [report for report in reports if isinstance(report, Finding)]:
            if "repeatable" not in trial.problem.policy.skip and unrepeatable(trial):
                yield Remark("layout", "skipped", "two runs differ even in the same layout")
            else:
                yield from (blame_rule(trial, f) if f.phase == "backward" else f for f in found)
            return
        compared |= not reports
        excuses += [report.message for report in reports]
    for excuse in excuses[:1]:
        yield Remark("layout", "note" if compared else "not_applicable", excuse)


def _variants(trial: Trial) -> Iterator[_Variant]:
    """Inputs and cotangents change together, which halves the runs that a right f costs."""
    leaves, seeds = trial.problem.leaves, list(trial.observation.cotangents.values())
    drawn = trial.problem.policy.drawn
    forms: list[_Form] = ["contiguous", "channels_last", "transposed", "strided"]
    if trial.backend.has_views and not drawn:
        forms += ["sliced", "conjugated"]
    for name in forms:
        inputs = name if _inputs(leaves, name) != list(leaves) else None
        cotangent = name if _alters(name, seeds) else None
        if drawn and name == "contiguous" and _alters("strided", seeds):
            cotangent = "strided"
        if inputs or cotangent:
            yield _Variant(inputs, cotangent)
            if drawn and inputs in ("contiguous", None):
                return  # The draws themselves go through the inputs' layouts.
    # A rule that writes to its cotangent cannot take a broadcast one, and `mutation` says why.
    written = any(write.role == "cotangent" for write in trial.observation.overwritten)
    if _alters("strided", seeds) and not drawn and not written:
        yield _Variant(None, "broadcast", constant=True)


def _inputs(leaves: Sequence[Leaf], layout: _Form | None) -> list[Leaf]:
    """A vector beside larger arrays is a weight or a bias, and those have no gaps."""
    matrices = any(leaf.value.ndim > 1 for leaf in leaves)
    fewest = 2 if layout == "strided" and matrices else 0
    return [_laid_out(leaf, layout) if leaf.value.ndim >= fewest else leaf for leaf in leaves]


def _alters(layout: _Form, leaves: Sequence[Leaf]) -> bool:
    return any(_laid_out(leaf, layout) is not leaf for leaf in leaves)


def _laid_out(leaf: Leaf, layout: _Form | None) -> Leaf:
    """The leaf itself where that layout would make no difference."""
    if layout is None or leaf.state or not leaf.value.size:
        return leaf
    if layout == "sliced":
        return _viewed(leaf, leaf.view._replace(offset=leaf.view.offset or ALIGNED))
    if layout == "conjugated":
        return _viewed(leaf, leaf.view._replace(conjugated=is_complex(leaf.dtype)))
    if layout == "contiguous":
        leaf = _viewed(leaf, PLAIN_VIEW)
    shape = leaf.value.shape
    differs = {
        "transposed": len(shape) >= 2 and min(shape[-2:]) > 1,
        "channels_last": len(shape) >= 4 and shape[1] > 1,
    }.get(layout, leaf.value.size > 1)
    return replace(leaf, layout=layout) if differs and layout != leaf.layout else leaf


def _viewed(leaf: Leaf, view: View) -> Leaf:
    return leaf if view == leaf.view else replace(leaf, view=view)


def _try(trial: Trial, variant: _Variant) -> list[Finding | Remark]:
    plain = pulled(trial, cotangents.CONSTANT) if variant.constant else trial.observation
    leaves = _inputs(trial.problem.leaves, variant.inputs)
    seeds = {path: _laid_out(leaf, variant.cotangent) for path, leaf in plain.cotangents.items()}
    how = _in_words(variant)
    try:
        run = pull_back(trial, trial.problem.subject, leaves, seeds)
    except RunFailed as failure:
        # A caller chooses the inputs' layout and is told at once. Nobody chooses the cotangent's.
        if failure.phase == "forward":
            return [Remark("layout", "note", f"{how} f raises {str(failure).splitlines()[0]}")]
        return [raised_under("layout", how, failure, trial)]
    outputs, gradients = values(run.outputs), values(run.gradients)
    if identical(outputs, values(plain.outputs)) and identical(gradients, values(plain.gradients)):
        reproductions(trial).append("layout")
        return []
    reports = list(departures(trial, "layout", plain, outputs, gradients, how, "as given"))
    if not reports and trial.problem.policy.drawn:
        reproductions(trial).append("layout")
    return reports


def _in_words(variant: _Variant) -> str:
    parts = [
        _IN_WORDS[form].format(article + noun) if form in _IN_WORDS else f"{article}{form} {noun}"
        for article, form, noun in [
            ("", variant.inputs, "inputs"),
            ("a ", variant.cotangent, "cotangent"),
        ]
        if form
    ]
    return f"with {' and '.join(parts)},"
