"""Split a file into documents, and parse each into plain data that JSON can hold."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from gradharness.cases.errors import Invalid, Key, dotted, shown
from gradharness.cases.yaml import matrix, snippets
from gradharness.cases.yaml.tree import TEXT_KEYS, Node, Text, parse

# YAML allows these markers only between documents. Splitting first confines a syntax error to one.
_MARKER = re.compile(r"^(?:(?:%.*\n(?:[ \t]*(?:#.*)?\n)*+){0,9}---|\.\.\.)(?=\s|\Z)", re.MULTILINE)


def read(content: bytes, default_name: str) -> list[dict[str, Any]]:
    """Return each document's `line`, `text` and `cases`. A broken case has the key `error`."""
    try:
        text = _decode(content)
    except Invalid as invalid:
        return [{"line": 1, "text": "", "cases": [_broken(invalid)]}]
    return [
        {"line": line, "text": document, "cases": list(_cases(document, line, default_name))}
        for line, document in _split(text)
    ]


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)  # YAML's rules for this are JSON's.
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = 1 + error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise Invalid(f"not {error.encoding.upper()} text: save it as UTF-8", line=line) from None
    # Concatenated files keep a byte-order mark each.
    return re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text))


def _split(text: str) -> Iterator[tuple[int, str]]:
    line, start = 1, 0
    for marker in [*_MARKER.finditer(text), None]:
        end = marker.start() if marker else len(text)
        if document := text[start:end].lstrip(" ") if start else text[:end]:
            body = re.sub(r"\A(?:[ \t]*\n)+", "", document)
            yield line + document.count("\n") - body.count("\n"), body
        if marker:
            line, start = line + text.count("\n", start, marker.end()), marker.end()


def _cases(document: str, line: int, default_name: str) -> Iterator[dict[str, Any]]:
    try:
        root = parse(document, line)
        if root is None:
            return
        if not isinstance(root.content, dict):
            found = shown(root.plain())
            message = f"expected a case, with title, inputs and code, got {found}"
            raise Invalid(f"{message}; put --- between cases", line=root.line)
        expanded = list(matrix.expand(root, default_name))
    except Invalid as invalid:
        yield _broken(invalid)
        return
    for case, variables in expanded:
        lines = {"": case.line}
        try:
            data = _plain(case, (), lines)
        except Invalid as invalid:
            yield _broken(invalid)
        else:
            yield {"data": data, "lines": lines, "variables": variables}


def _broken(invalid: Invalid) -> dict[str, Any]:
    return {"error": str(invalid), "line": invalid.line}


def _plain(node: Node, key: Key, lines: dict[str, int]) -> Any:
    """Convert a node to plain data, with code as snippets. Record each key's line in `lines`."""
    content = node.content
    if isinstance(content, Text):
        if snippets.holds_code(key) and isinstance(content.value, str):
            return _snippet(content, key)
        return content.text if key[0] in TEXT_KEYS and not node.is_null else content.value
    plain = {}
    for name, child in content.items() if isinstance(content, dict) else enumerate(content):
        if child.line != node.line:
            lines[dotted((*key, name))] = child.line
        plain[name] = _plain(child, (*key, name), lines)
    return plain if isinstance(content, dict) else list(plain.values())


def _snippet(code: Text, key: Key) -> dict[str, Any]:
    snippet = snippets.locate(code.text, code.style, code.source, code.first_line)
    try:
        with warnings.catch_warnings(action="ignore"):  # Warnings are shown when the case runs.
            snippets.compiled(snippet, "<case>")
    except Invalid as invalid:
        folded = code.style != "|" and "\n" in code.source.strip()
        hint = "; YAML joins these lines, so start the code with |" if folded else ""
        raise Invalid(invalid.message + hint, *key, line=invalid.line) from None
    return snippet._asdict()
