"""Expand `matrix:` into one case for each combination of its variables' values.

`code` gets the values as globals, not by text substitution, so they stay data and no line moves.
"""

import itertools
import keyword
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gradharness.cases import limits
from gradharness.cases.errors import Invalid, Key
from gradharness.cases.yaml.snippets import holds_code
from gradharness.cases.yaml.tree import Node, Text

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\$(\w+)")


@dataclass(frozen=True)
class _Choice:
    value: Node
    patch: Node | None = None  # the keys of the case that differ for this value


def expand(root: Node, default_name: str) -> Iterator[tuple[Node, dict[str, Any]]]:
    """Yield each case of a document, with the values of its variables."""
    assert isinstance(root.content, dict)
    content = {"name": Node(Text(default_name, "'"), root.line)} | root.content
    matrix = content.pop("matrix", None)
    axes = {} if matrix is None or matrix.is_null else _axes(matrix, root.size)
    for choices in itertools.product(*axes.values()):
        values = {variable: choice.value for variable, choice in zip(axes, choices, strict=True)}
        case = replace(root, content=content)
        for choice in choices:
            case = _patched(case, choice.patch) if choice.patch else case
        # These are appended to the name, unless the chosen value sets `name` itself.
        varied = [
            variable
            for variable, choice in zip(axes, choices, strict=True)
            if len(axes[variable]) > 1 and not (choice.patch and "name" in choice.patch.plain())
        ]
        if values:
            case = _substituted(_named(case, values, varied), values, ())
        yield case, {variable: node.plain() for variable, node in values.items()}


def _axes(matrix: Node, document_size: int) -> dict[str, list[_Choice]]:
    if not isinstance(matrix.content, dict):
        raise Invalid("expected a mapping such as {op: [sin, cos]}", "matrix", line=matrix.line)
    axes = {}
    for variable, node in matrix.content.items():
        key = ("matrix", variable)
        if not variable.isidentifier() or keyword.iskeyword(variable) or variable in {"f", "xp"}:
            raise Invalid("expected a Python name other than f and xp", *key, line=node.line)
        entries = node.content if isinstance(node.content, list) else [node]
        axes[variable] = [choice for entry in entries for choice in _choices(entry, key)]
        if node.is_null or not axes[variable]:
            raise Invalid("expected at least one value", *key, line=node.line)
    count = math.prod(map(len, axes.values()))
    shared = document_size - matrix.size
    size = sum(
        count // len(choices) * sum(c.value.size + (c.patch or c.value).size for c in choices)
        for choices in axes.values()
    )
    if count > limits.MATRIX_CASES or count * shared + size > limits.NODES:
        limit = f"{limits.MATRIX_CASES:,} cases and {limits.NODES:,} values"
        raise Invalid(f"{count:,} cases; the limit is {limit}", "matrix", line=matrix.line)
    return axes


def _choices(entry: Node, key: Key) -> Iterator[_Choice]:
    if not isinstance(entry.content, dict):
        yield _Choice(entry)
        return
    for value, patch in entry.content.items():
        if not (patch.is_null or isinstance(patch.content, dict)):
            message = "expected the keys of the case that differ for this value"
            raise Invalid(message, *key, value, line=patch.line)
        yield _Choice(Node(Text(value), patch.line), None if patch.is_null else patch)


def _patched(base: Node, patch: Node) -> Node:
    """Apply a patch: mappings merge key by key, null removes a key, and anything else replaces."""
    if not (isinstance(base.content, dict) and isinstance(patch.content, dict)):
        return patch
    content = dict(base.content)
    for name, change in patch.content.items():
        if change.is_null and name != "const":
            content.pop(name, None)
        else:
            content[name] = _patched(content[name], change) if name in content else change
    return Node(content, patch.line)


def _named(case: Node, values: dict[str, Node], varied: list[str]) -> Node:
    assert isinstance(case.content, dict)
    name = case.content.get("name")
    if name is None or not isinstance(name.content, Text):
        return case
    template = name.content.text
    mentioned = {match[1] or match[2] for match in _PLACEHOLDER.finditer(template)}
    labels = {variable: _label(node) for variable, node in values.items()}
    parts = [_filled(template, labels)]
    for variable in (variable for variable in varied if variable not in mentioned):
        is_word = isinstance(values[variable].plain(), str)
        parts += [labels[variable]] if is_word else [variable, labels[variable]]
    line = values[varied[0]].line if varied else name.line
    return replace(case, content=case.content | {"name": Node(Text("_".join(parts), "'"), line)})


def _label(value: Node) -> str:
    return re.sub(r"[^\w.+-]+", "_", _as_text(value)).strip("_") or "none"


def _as_text(value: Node) -> str:
    return value.content.text if isinstance(value.content, Text) else str(value.plain())


def _substituted(node: Node, values: dict[str, Node], key: Key) -> Node:
    content = node.content
    if holds_code(key):
        return node
    if isinstance(content, dict):
        mapping = {name: _substituted(n, values, (*key, name)) for name, n in content.items()}
        return replace(node, content=mapping)
    if isinstance(content, list):
        return replace(node, content=[_substituted(n, values, (*key, 0)) for n in content])
    if "$" not in content.text:
        return node
    if (whole := _PLACEHOLDER.fullmatch(content.text)) and (whole[1] or whole[2]) in values:
        return values[whole[1] or whole[2]]
    text = _filled(content.text, {variable: _as_text(value) for variable, value in values.items()})
    return replace(node, content=Text(text, "'"))


def _filled(template: str, texts: dict[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: texts.get(match[1] or match[2], match[0]), template)
