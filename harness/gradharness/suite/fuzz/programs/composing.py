"""Whole programs, as the `inputs` and the `code` of a case."""

import re
import textwrap
from typing import Any

from hypothesis import strategies as st

from gradharness.suite.fuzz.programs.draft import Draft, Variable
from gradharness.suite.fuzz.programs.steps import HELPERS, steps_for

_MAX_STEPS = 8
_LAYOUTS = ("contiguous", "contiguous", "transposed", "strided")


@st.composite
def programs(draw: st.DrawFn) -> dict[str, Any]:
    draft = Draft(draw)
    draft.leaf(draft.shape())
    for _ in range(_MAX_STEPS):
        # Mostly the newest variable, so that steps build on one another.
        x = draft.choose([*draft.variables[-1:] * len(draft.variables), *draft.variables])
        draft.choose(steps_for(x))(draft, x)
        if not draft.choose((False, *[True] * 5)):
            break
    outputs = dict.fromkeys([draft.variables[-1].name, draft.choose(draft.variables[::-1]).name])
    inputs, unpacking = _arguments(draft)
    body = "\n".join([*unpacking, *draft.lines, f"return {', '.join(outputs)}"])
    function = f"def f({', '.join(inputs)}):\n{textwrap.indent(body, '    ')}\n"
    return {"inputs": inputs, "code": _with_its_needs(function)}


def _arguments(draft: Draft) -> tuple[dict[str, Any], list[str]]:
    """The leaves, side by side or in one struct, and the lines that take them out of it."""
    specs = {leaf.name: _spec(draft, leaf) for leaf in draft.leaves}
    kind = draft.choose((None, "dict", "dataclass", "namedtuple", "list", "tuple"))
    if kind is None:
        return specs, []
    if kind in ("list", "tuple"):
        return {"s": {"struct": kind, "items": [*specs.values()]}}, [f"[{', '.join(specs)}] = s"]
    access = "{0} = s['{0}']" if kind == "dict" else "{0} = s.{0}"
    return {"s": {"struct": kind, "fields": specs}}, [access.format(name) for name in specs]


def _spec(draft: Draft, leaf: Variable) -> dict[str, Any]:
    layout = draft.choose(_LAYOUTS) if len(leaf.shape) > 1 else "contiguous"
    spec = {"shape": list(leaf.shape), "dtype": leaf.dtype, "device": leaf.place, "layout": layout}
    return {key: v for key, v in spec.items() if v not in ("float32", "device", "contiguous")}


def _with_its_needs(function: str) -> str:
    code = "\n".join([*(text for name, text in HELPERS.items() if name in function), function])
    imports = [f"import {module}" for module in ("collections", "dataclasses") if module in code]
    if ours := sorted(set(re.findall(r"custom_vjp|to_device|to_host", code))):
        imports.append(f"from gradharness import {', '.join(ours)}")
    return "\n".join([*imports, "", code]).lstrip()
