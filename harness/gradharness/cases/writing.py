"""Write a case as the text of a case file."""

import io
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import LiteralScalarString

from gradharness.cases.schema.case import Case
from gradharness.cases.schema.field_types import Model
from gradharness.cases.schema.inputs import Dim
from gradharness.cases.schema.sections import Fuzz, Rules
from gradharness.cases.yaml.snippets import Snippet

_FIRST = ("name", "title", "source", "description")
_LAST = ("dims", "inputs", "code", "bugs", "expect")


def write_case(case: Case) -> str:
    """Return text that loads as the same case, apart from its origin."""
    data = _shortest_form(case)
    if case.variables:
        data["matrix"] = {variable: [value] for variable, value in case.variables.items()}
    order = sorted(data, key=lambda key: (key not in _FIRST, key in _LAST))
    return dump({key: data[key] for key in order})


def _shortest_form(value: Any) -> Any:
    match value:
        case Snippet(text):
            return text.rstrip("\n") + "\n"
        case {"default": Snippet() as only} if len(value) == 1:
            return _shortest_form(only)
        case Dim(min=None, max=None, loop=False):
            return value.default
        case Fuzz(examples=0):
            return False
        case Model():
            data = {
                field.alias or name: _shortest_form(part)
                for name, field in type(value).model_fields.items()
                if name not in value.internal_fields
                and not _is_default(part := vars(value)[name], field)
            }
            if isinstance(value, Rules) and value.allow:
                data["allow"] = {g: "any" if n == math.inf else n for g, n in value.allow.items()}
            return data
        case dict():
            return {key: _shortest_form(part) for key, part in value.items()}
        case list():
            return [_shortest_form(part) for part in value]
    return value


def _is_default(value: Any, field: FieldInfo) -> bool:
    default = field.get_default(call_default_factory=True, validated_data={})
    return value is None if default is None else bool(value == default)


def dump(document: dict[str, Any]) -> str:
    """Return plain data and NumPy arrays as YAML, laid out as a person would write a case."""
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.width = 100
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(_styled(document, depth=0), text)
    return text.getvalue()


def _styled(value: Any, depth: int) -> Any:
    styled: CommentedMap | CommentedSeq
    if isinstance(value, np.ndarray) and value.ndim:
        value = list(value)
    if isinstance(value, dict):
        styled = CommentedMap({key: _styled(part, depth + 1) for key, part in value.items()})
        inline = depth > 1 and _fit_in_braces(styled.values()) and not _has_rows(value.get("value"))
    elif isinstance(value, list | tuple):
        styled = CommentedSeq(_styled(part, depth + 1) for part in value)
        inline = _fit_in_braces(styled) and not _has_rows(value)
    else:
        return _scalar(value[()] if isinstance(value, np.ndarray) else value)
    if inline:
        styled.fa.set_flow_style()
    return styled


def _has_rows(value: Any) -> bool:
    """Return whether this is an array that is too large to read on one line."""
    if isinstance(value, list) and all(isinstance(row, np.ndarray) for row in value):
        value = np.array(value)
    return isinstance(value, np.ndarray) and value.ndim > 1 and value.size > 6


def _fit_in_braces(parts: Iterable[Any]) -> bool:
    return not any(
        isinstance(part, CommentedMap | LiteralScalarString)
        or (isinstance(part, CommentedSeq) and not part.fa.flow_style())
        for part in parts
    )


def _scalar(value: Any) -> Any:
    if isinstance(value, complex | np.complexfloating):
        return f"{_scalar(value.real)}{_scalar(value.imag):+}j"
    if isinstance(value, np.floating):
        value = float(str(value))  # the fewest digits that identify the number in its own dtype
        whole = value.is_integer() and abs(value) < 1e6 and str(value) != "-0.0"
        return int(value) if whole else value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str) and "\n" in value and value.replace("\n", "").isprintable():
        return LiteralScalarString(value)
    return value
