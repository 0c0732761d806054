"""YAML 1.2 as a tree that remembers its lines. Tags construct nothing, and aliases are counted."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from gradharness.cases import limits
from gradharness.cases.errors import Invalid, Key

_CORE_TAG = "tag:yaml.org,2002:"
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,300}")
_PREFIXED_INTEGER = re.compile(r"0x[0-9a-fA-F]{1,200}|0o[0-7]{1,300}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_SPECIAL_FLOAT = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)

Scalar: TypeAlias = str | int | float | bool | None


@dataclass(frozen=True)
class Text:
    """A scalar as it was written."""

    text: str
    style: str | None = None  # one of | > ' ", or None if it is plain
    source: str = ""  # its stretch of the file
    first_line: int = 0  # of `source`

    @property
    def value(self) -> Scalar:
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
    size: int = 1  # in values, with aliases expanded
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


def parse(text: str, first_line: int) -> Node | None:
    """The one document in `text`, or None if it is empty."""
    try:
        root = _Composer(text, first_line).document()
    except ReaderError as error:
        line = first_line + text.count("\n", 0, error.position)
        raise Invalid(f"YAML forbids the character U+{error.character:04X}", line=line) from None
    except MarkedYAMLError as error:
        raise _syntax_fault(error, text, first_line) from None
    return None if root is None or root.is_null else root


def _syntax_fault(error: MarkedYAMLError, text: str, first_line: int) -> Invalid:
    mark, opening = error.problem_mark, error.context_mark
    complaint = f"not valid YAML: {error.problem}"
    if error.context and opening and opening.line != mark.line:
        complaint += f", {error.context} that starts on line {first_line + opening.line}"
    row = min(mark.line, text.rstrip().count("\n"))
    if "\t" in text.split("\n")[row]:
        complaint += "; use spaces, not tabs"
    elif "\xa0" in text:
        line = first_line + text.count("\n", 0, text.index("\xa0"))
        complaint += f"; line {line} has a no-break space, which YAML does not take for a space"
    elif "mapping values are not allowed" in complaint:
        complaint += "; check the indentation, and quote any text that holds ': '"
    return Invalid(complaint, line=first_line + row)


def _rejoined(before: Node, rest: Text) -> Node | None:
    """Within braces, YAML cuts `shape: (3, 4)` at the comma and takes `4)` for a key."""
    start = before.content
    if not isinstance(start, Text) or start.style or not start.text.startswith("("):
        return None
    unclosed = start.text.count("(") > start.text.count(")")
    return replace(before, content=Text(f"{start.text}, {rest.text}")) if unclosed else None


class _Composer:
    def __init__(self, text: str, first_line: int) -> None:
        self._text, self._first_line = text, first_line
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node | None:
        first = next((e for e in self._events if isinstance(e, events.NodeEvent)), None)
        root = None if first is None else self._node(first, ())
        for _ in self._events:  # What follows the document may still be a syntax error.
            pass
        return root

    def _node(self, event: Any, key: Key) -> Node:
        line = self._first_line + event.start_mark.line
        if not isinstance(event, events.AliasEvent):
            node = self._written(event, key, line) if len(key) <= limits.NESTING else None
        elif (node := self._anchors.get(event.anchor)) is None:
            complaint = f"*{event.anchor} needs an anchor that ends earlier in this document"
            raise Invalid(complaint, *key, line=line)
        if node is None or len(key) + node.depth > limits.NESTING:
            raise Invalid(f"nested more than {limits.NESTING} deep", *key[:3], line=line)
        if node.size > limits.NODES:
            complaint = f"more than {limits.NODES:,} values, with aliases expanded"
            raise Invalid(complaint, *key, line=line)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _written(self, event: Any, key: Key, line: int) -> Node:
        tag = str(event.tag or "").removeprefix(_CORE_TAG)
        if tag not in {"", "str", "int", "float", "bool", "null", "seq", "map"}:
            raise Invalid(f"the tag {tag} is not supported: write a plain value", *key, line=line)
        if isinstance(event, events.ScalarEvent):
            source = self._text[event.start_mark.index : event.end_mark.index]
            style = (event.style or "'") if tag == "str" else None if tag else event.style
            return Node(Text(event.value, style, source, line), line)
        content: list[Node] | dict[str, Node]
        if isinstance(event, events.SequenceStartEvent):
            content = [self._node(item, (*key, i)) for i, item in enumerate(self._children())]
        else:
            content = self._mapping(key)
        children = content.values() if isinstance(content, dict) else content
        size = 1 + sum(child.size for child in children)
        return Node(content, line, size, 1 + max((child.depth for child in children), default=0))

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _mapping(self, key: Key) -> dict[str, Node]:
        own: dict[str, Node] = {}
        name = ""
        for event in self._children():
            label = self._node(event, (*key, "?"))
            if not isinstance(label.content, Text):
                raise Invalid("expected a name as the key", *key, line=label.line)
            value = self._node(next(self._events), (*key, label.content.text))
            if value.is_null and name in own and (whole := _rejoined(own[name], label.content)):
                own[name] = whole
                continue
            name = label.content.text.strip()
            if name in own:
                complaint = f"repeated key, first on line {own[name].line}"
                raise Invalid(complaint, *key, name, line=label.line)
            own[name] = replace(value, line=label.line)
        merged: dict[str, Node] = {}
        if (merge := own.pop("<<", None)) is not None:
            for source in merge.content if isinstance(merge.content, list) else [merge]:
                if not isinstance(source.content, dict):
                    raise Invalid("expected a mapping to merge", *key, "<<", line=merge.line)
                merged = source.content | merged
        return merged | own
