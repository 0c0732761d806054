"""Compile Python code from a YAML file, with the line numbers of that file."""

import ast
import re
import warnings
from types import CodeType
from typing import NamedTuple

from gradharness.cases.errors import Invalid, Key

_ESCAPE = re.compile(r"\\(x..|u....|U........|.)")


class Snippet(NamedTuple):
    text: str
    lines: list[int]  # for each line of the text, the line of the file that holds it

    def line(self, own: int | None) -> int:
        return self.lines[min(max(own or 1, 1), len(self.lines)) - 1]


def holds_code(key: Key) -> bool:
    return key[:1] == ("code",) or (key[:1], key[2:3]) == (("bugs",), ("code",))


def locate(text: str, style: str | None, source: str, first_line: int) -> Snippet:
    """Find the lines of a scalar in `source`, the slice of the file that it was read from."""
    rows = text.split("\n")
    if style in {"|", ">"}:  # The text starts below the header, which may hold an anchor too.
        header = re.match(r"(?s).*?[|>][^\n]*\n?", source)
        skipped = header[0] if header else ""
        source, first_line = source[len(skipped) :], first_line + skipped.count("\n")
    if style == "|":
        return Snippet(text, list(range(first_line, first_line + len(rows))))
    # Folding and quoting change only spaces and punctuation, so counting letters finds each line.
    written = _ESCAPE.sub("", source) if style == '"' else source
    letters = [
        first_line + number
        for number, row in enumerate(written.split("\n"))
        for _ in re.findall(r"[A-Za-z0-9]", row)
    ] or [first_line]
    lines, passed = [], 0
    for row in rows:
        lines.append(letters[min(passed, len(letters) - 1)])
        passed += len(re.findall(r"[A-Za-z0-9]", row))
    return Snippet(text, lines)


def compiled(snippet: Snippet, file: str) -> CodeType:
    """Compile a snippet. A syntax error raises `Invalid`, with the line in the file."""
    try:
        with warnings.catch_warnings(action="ignore"):  # They would name the wrong lines.
            tree = ast.parse(snippet.text)
    except SyntaxError as error:
        message = re.sub(r"(?<=line )\d+", lambda n: str(snippet.line(int(n[0]))), error.msg)
        raise Invalid(f"not valid Python: {message}", line=snippet.line(error.lineno)) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise Invalid(f"not valid Python: {error}", line=snippet.line(1)) from None
    for node in ast.walk(tree):
        if "end_lineno" in (at := vars(node)):
            at["lineno"], at["end_lineno"] = map(snippet.line, (at["lineno"], at["end_lineno"]))
            if at["lineno"] == at["end_lineno"]:
                at["end_col_offset"] = max(at["col_offset"], at["end_col_offset"])
    try:
        return compile(tree, file, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise Invalid(f"not valid Python: {error.msg}", line=error.lineno) from None
    except RecursionError as error:
        raise Invalid(f"not valid Python: {error}", line=snippet.line(1)) from None
