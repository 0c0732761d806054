"""The memory layouts to try: the same inputs and cotangents, with other strides and views."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from gradharness.core.dtypes import is_complex
from gradharness.core.leaves import ALIGNED, PLAIN_VIEW, Leaf, View
from gradharness.core.names import Layout

Form: TypeAlias = Literal[Layout, "sliced", "padded", "conjugated"]

_IN_WORDS: dict[Form, str] = {
    "sliced": "{} at a storage offset",
    "padded": "{} with gaps between the rows",
    "conjugated": "{} under the conjugate bit",
}


class LayoutChange(NamedTuple):
    """A form for the inputs and one for the cotangents. None leaves them as they are."""

    inputs: Form | None
    cotangent: Form | None

    def of_inputs(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        # A vector beside larger arrays is a weight or a bias, and those are never strided.
        matrices = any(leaf.value.ndim > 1 for leaf in leaves)
        fewest = 2 if self.inputs == "strided" and matrices else 0
        return [_in_form(x, self.inputs) if x.value.ndim >= fewest else x for x in leaves]

    def of_cotangents(self, cotangents: Mapping[str, Leaf]) -> dict[str, Leaf]:
        return {path: _in_form(leaf, self.cotangent) for path, leaf in cotangents.items()}

    def __str__(self) -> str:
        parts = [
            _IN_WORDS[form].format(a + noun) if form in _IN_WORDS else f"{a}{form} {noun}"
            for a, form, noun in [("", self.inputs, "inputs"), ("a ", self.cotangent, "cotangent")]
            if form
        ]
        return " and ".join(parts)


def layout_changes(
    leaves: Sequence[Leaf], cotangents: Mapping[str, Leaf], *, has_views: bool, quick: bool
) -> Iterator[LayoutChange]:
    """Yield each change that makes a difference to these arrays.

    Inputs and cotangents change together, which halves the runs that a right f costs.
    """

    def alters_cotangents(form: Form) -> bool:
        return any(_in_form(leaf, form) is not leaf for leaf in cotangents.values())

    forms: list[Form] = ["contiguous", "channels_last", "transposed", "strided"]
    if has_views and not quick:
        forms += ["sliced", "padded", "conjugated"]
    for form in forms:
        inputs = form if LayoutChange(form, None).of_inputs(leaves) != list(leaves) else None
        cotangent = form if alters_cotangents(form) else None
        if quick and form == "contiguous" and alters_cotangents("strided"):
            cotangent = "strided"
        if inputs or cotangent:
            yield LayoutChange(inputs, cotangent)
            if quick and inputs in ("contiguous", None):
                return  # Fuzzing itself draws the layouts of the inputs.
    if alters_cotangents("strided") and not quick:
        yield LayoutChange(None, "broadcast")


def _in_form(leaf: Leaf, form: Form | None) -> Leaf:
    """Return the leaf in that form, or the very same leaf if it would make no difference."""
    if form is None or leaf.state or not leaf.value.size:
        return leaf
    if form == "sliced":
        return _viewed(leaf, leaf.view._replace(offset=leaf.view.offset or ALIGNED))
    if form == "padded":
        has_rows = leaf.value.ndim > 1 and leaf.value.size > leaf.value.shape[-1]
        padded = leaf.view._replace(padded=True)
        return replace(leaf, layout="contiguous", view=padded) if has_rows else leaf
    if form == "conjugated":
        return _viewed(leaf, leaf.view._replace(conjugated=is_complex(leaf.dtype)))
    if form == "contiguous":
        leaf = _viewed(leaf, PLAIN_VIEW)
    shape = leaf.value.shape
    differs = {
        "transposed": len(shape) >= 2 and min(shape[-2:]) > 1,
        "channels_last": len(shape) >= 4 and shape[1] > 1,
    }.get(form, leaf.value.size > 1)
    return replace(leaf, layout=form) if differs and form != leaf.layout else leaf


def _viewed(leaf: Leaf, view: View) -> Leaf:
    return leaf if view == leaf.view else replace(leaf, view=view)
