"""Parse a YAML 1.2 document into a tree of nodes with line numbers.

ruamel composes the document, but constructs no objects: its constructors would lose the lines and
the spelling of scalars, and would not count the values that aliases expand to.
"""

import operator
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from gradharness.cases import limits
from gradharness.cases.errors import Invalid, Key, shown

TEXT_KEYS = {"name", "title", "description", "source", "tags"}  # here 1.10 is not the number 1.1

_TOO_DEEP = f"nested more than {limits.NESTING} deep"
_CORE_TAG = "tag:yaml.org,2002:"
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,300}")
_PREFIXED_INTEGER = re.compile(r"0x[0-9a-fA-F]{1,200}|0o[0-7]{1,300}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_SPECIAL_FLOAT = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(\.\d{3})*,\d+([eE][-+]?\d+)?j?")
_ZERO_AFTER_COMMA = re.compile(r"(?<![\w.])[-+]?\d+,0\d+(?:,\d{3})*")
_DOTTED_THOUSANDS = re.compile(r"(?<![\w.])[1-9]\d{0,2}\.000(?![\w.])")


@dataclass(frozen=True)
class Text:
    """A scalar as it was written."""

    text: str
    style: str | None = None  # one of | > ' ", or None if it is plain
    source: str = ""  # the slice of the file that it was read from
    first_line: int = 0  # of `source`

    @property
    def value(self) -> str | int | float | bool | None:
        text = self.text
        if self.style:
            return text
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if _INTEGER.fullmatch(text):
            return int(text)
        if _PREFIXED_INTEGER.fullmatch(text):
            return int(text, 0)
        if _SPECIAL_FLOAT.fullmatch(text):
            return float(text.replace(".", ""))
        return float(text) if _FLOAT.fullmatch(text) else text


@dataclass(frozen=True)
class Node:
    content: "Text | list[Node] | dict[str, Node]"
    line: int  # of its key, if it has one
    size: int = 1  # the number of values in it, with aliases expanded
    depth: int = 0

    @property
    def is_null(self) -> bool:
        return isinstance(self.content, Text) and self.content.value is None

    def plain(self) -> Any:
        if isinstance(self.content, dict):
            return {name: child.plain() for name, child in self.content.items()}
        if isinstance(self.content, list):
            return [child.plain() for child in self.content]
        return self.content.value


class _Untagged(VersionedResolver):
    """Infers no tags, which is slow and would hide whether a tag was written."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Tag:
        return Tag(suffix="")


def parse(text: str, first_line: int) -> Node | None:
    """Return the tree of the one document in `text`, or None if it is empty."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.max_depth = _Untagged, limits.NESTING + 1
    try:
        with warnings.catch_warnings(action="ignore"):  # YAML allows an anchor to be redefined.
            composed = yaml.compose(text)
    except ReaderError as error:
        line = first_line + text.count("\n", 0, error.position)
        raise Invalid(f"YAML forbids the character U+{error.character:04X}", line=line) from None
    except MaxDepthExceededError as error:
        raise Invalid(_TOO_DEEP, line=first_line + error.problem_mark.line) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, first_line) from None
    except (ValueError, OverflowError, LookupError, AssertionError) as error:  # with no position
        bad = re.search(r"\\U(?!000|0010)\w{8}|(?m:^%YAML.*)", text)
        line = first_line + text.count("\n", 0, bad.start() if bad else 0)
        cause = f"{bad[0]} is out of range" if bad else error
        raise Invalid(f"not valid YAML: {cause}", line=line) from None
    root = composed and _Converter(text, first_line).convert(composed, ())
    return None if root is None or root.is_null else root


def _syntax_error(error: MarkedYAMLError, text: str, first_line: int) -> Invalid:
    mark, opening = error.problem_mark, error.context_mark
    message = f"not valid YAML: {error.problem}"
    if error.context and opening and opening.line != mark.line:
        message += f", {error.context} that starts on line {first_line + opening.line}"
    row = min(mark.line, text.rstrip().count("\n"))
    if "\t" in (source := text.split("\n")[row]):
        message += "; use spaces, not tabs"
    elif source.startswith("```"):
        message += "; remove Markdown's ``` lines"
    elif "\xa0" in text:
        line = first_line + text.count("\n", 0, text.index("\xa0"))
        message += f"; line {line} has a no-break space, which YAML does not take for a space"
    elif "mapping values are not allowed" in message:
        message += "; check the indentation, and quote any text that holds ': '"
    return Invalid(message, line=first_line + row)


def _ambiguous_numbers(text: str, key: Key, is_list: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield each number that may have a thousands separator or decimal comma, and its readings.

    `[2,128]` is a list of two. But no item starts with 0, as in `[1,024]`, and a list with a space
    after only some commas, such as `[1,5, 2,25]`, may use the others inside numbers.
    """
    suspects = [text]
    if is_list:
        parts = re.split(r",\s+|;\s*", text.strip("()[], "))
        suspects = [*(parts if len(parts) > 1 else ()), *_ZERO_AFTER_COMMA.findall(text)]
    for number in suspects:
        readings = [number.replace(",", "")] if _THOUSANDS.fullmatch(number) else []
        if _DECIMAL_COMMA.fullmatch(number):
            readings.append(number.replace(".", "").replace(",", "."))
        if readings:
            yield number, readings
    if key[0] in {"dims", "fuzz"} or {"shape", "size"} & set(key[-2:]):  # Only these are counts.
        yield from ((n, [n.replace(".", ""), n[:-4]]) for n in _DOTTED_THOUSANDS.findall(text))


def _is_plain(raw: Any) -> bool:
    return isinstance(raw, ScalarNode) and not raw.style


def _comma(left: Any, right: Any) -> str:
    """Return the separator between two neighbours in brackets or braces."""
    return "," if left.end_mark.index + 1 == right.start_mark.index else ", "


def _rejoined(pairs: list[Any]) -> list[Any]:
    """Undo the cut that YAML makes at the comma of `{shape: (3, 4)}` or `{rtol: 0,5}`.

    It reads the text after the comma as a key with no value.
    """
    joined = pairs[:1]
    for key, value in pairs[1:]:
        last_key, last = joined[-1]
        if all(map(_is_plain, (last, key, value))) and not value.value:
            text = last.value + _comma(last, key) + key.value
            unclosed = text.startswith("(") and last.value.count("(") > last.value.count(")")
            if unclosed or re.fullmatch(r"[-+]?[\d.,]*\d,\d\S*", text):
                joined[-1] = last_key, ScalarNode(last.tag, text, last.start_mark, key.end_mark)
                continue
        joined.append((key, value))
    return joined


class _Converter:
    """Converts ruamel's nodes to ours, and enforces the limits on size and depth."""

    def __init__(self, text: str, first_line: int) -> None:
        self._text, self._first_line = text, first_line
        # An alias is the same object as its anchor. None marks a conversion in progress.
        self._nodes: dict[Any, Node | None] = {}

    def convert(self, raw: Any, key: Key) -> Node:
        line = self._first_line + raw.start_mark.line
        if raw not in self._nodes:
            self._nodes[raw] = None
            self._nodes[raw] = self._new_node(raw, key, line)
        if (node := self._nodes[raw]) is None:
            message = f"*{raw.anchor} needs an anchor that ends earlier in this document"
            raise Invalid(message, *key, line=line)
        if len(key) + node.depth > limits.NESTING:
            raise Invalid(_TOO_DEEP, *key[:3], line=line)
        if node.size > limits.NODES:
            message = f"more than {limits.NODES:,} values, with aliases expanded"
            raise Invalid(message, *key, line=line)
        return node

    def _new_node(self, raw: Any, key: Key, line: int) -> Node:
        tag = str(raw.tag).removeprefix(_CORE_TAG)
        if tag not in {"", "str", "int", "float", "bool", "null", "seq", "map"}:
            raise Invalid(f"the tag {tag} is not supported: write a plain value", *key, line=line)
        if isinstance(raw, ScalarNode):
            source = self._text[raw.start_mark.index : raw.end_mark.index]
            style = (raw.style or "'") if tag == "str" else None if tag else raw.style
            is_list = key[-1:] in {("shape",), ("range",)}  # They may be written as "(3, 4)".
            if (is_list or not style) and ("," in raw.value or ".000" in raw.value):
                self._check_numbers(raw.value, raw, key, is_list)
            return Node(Text(raw.value, style, source, line), line)
        content = self._list(raw, key) if isinstance(raw, SequenceNode) else self._mapping(raw, key)
        children = content.values() if isinstance(content, dict) else content
        size = 1 + sum(child.size for child in children)
        return Node(content, line, size, 1 + max((child.depth for child in children), default=0))

    def _list(self, raw: Any, key: Key) -> list[Node]:
        commas = list(map(_comma, raw.value, raw.value[1:])) if raw.flow_style else []
        if "," in commas:
            items = (item.value if _is_plain(item) else "_" for item in raw.value)
            text = "".join(map(operator.add, items, [*commas, ""]))
            self._check_numbers(text, raw, key, is_list=True)
        return [self.convert(item, (*key, i)) for i, item in enumerate(raw.value)]

    def _check_numbers(self, text: str, raw: Any, key: Key, is_list: bool) -> None:
        if key and key[0] not in TEXT_KEYS:
            for number, readings in _ambiguous_numbers(text, key, is_list):
                start = max(raw.start_mark.index, self._text.find(number, raw.start_mark.index))
                other = "put a space after each comma between numbers" if is_list else "quote text"
                message = f"{shown(number)} is ambiguous: write {' or '.join(readings)}"
                message += f" for one number, and {other}" if "," in number else ""
                raise Invalid(
                    message, *key, line=self._first_line + self._text.count("\n", 0, start)
                )

    def _mapping(self, raw: Any, key: Key) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for raw_key, raw_value in _rejoined(raw.value):
            label = self.convert(raw_key, (*key, "?"))
            if not isinstance(label.content, Text):
                raise Invalid("expected a name as the key", *key, line=label.line)
            if (name := label.content.text.strip()) in own:
                message = f"repeated key, first on line {own[name].line}"
                raise Invalid(message, *key, name, line=label.line)
            own[name] = replace(self.convert(raw_value, (*key, name)), line=label.line)
        merged: dict[str, Node] = {}
        if (merge := own.pop("<<", None)) is not None:
            for source in merge.content if isinstance(merge.content, list) else [merge]:
                if not isinstance(source.content, dict):
                    raise Invalid("expected a mapping to merge", *key, "<<", line=merge.line)
                merged = source.content | merged
        return merged | own
