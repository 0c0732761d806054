"""Arrays written as nested lists, in an input's `value` and in `expect`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from gradharness.cases.errors import Invalid, Key, dotted, shown, unknown

Shape: TypeAlias = tuple[int, ...]


def numbers(literal: Any) -> Any:
    """Return the nested lists, with text such as "1+2j" or "inf" read as a number."""
    if isinstance(literal, list):
        return [numbers(item) for item in literal]
    if isinstance(literal, int | float | complex):
        return literal
    if isinstance(literal, str):
        for read in (int, float, complex):
            try:
                return read(re.sub(r"\s*([+-])\s*", r"\1", literal))
            except ValueError:
                continue
    raise Invalid(f"expected a number or nested lists of numbers, got {shown(literal)}")


def shape_of(literal: Any) -> Shape:
    if not isinstance(literal, list):
        return ()
    inner = {shape_of(item) for item in literal} or {()}
    if len(inner) > 1:
        raise Invalid("expected rows of equal length")
    return (len(literal), *inner.pop())


def elements(literal: Any) -> Iterator[complex]:
    if isinstance(literal, list):
        for item in literal:
            yield from elements(item)
    else:
        yield literal


def by_path(literal: Any, path: str, shapes: Mapping[str, Shape], key: Key) -> dict[str, Any]:
    """Split the literal for the container at `path` into one for each of its arrays, by path."""
    if path in shapes:
        try:
            values = numbers(literal)
            found = shape_of(values)
        except Invalid as invalid:
            raise Invalid(invalid.message, *key) from None
        if found != shapes[path] and not (0 in found and 0 in shapes[path]):
            raise Invalid(f"expected shape {list(shapes[path])}, got {list(found)}", *key)
        return {path: values}
    if path and not any(other.startswith((f"{path}.", f"{path}[")) for other in shapes):
        raise Invalid(unknown("array", path, shapes), *key)
    if not isinstance(literal, dict | list):
        raise Invalid(f"expected a list or a mapping, as the arrays are {', '.join(shapes)}", *key)
    arrays: dict[str, Any] = {}
    for name, part in literal.items() if isinstance(literal, dict) else enumerate(literal):
        step = int(name) if isinstance(name, str) and name.isdecimal() else name
        spellings = (dotted((path, name)), str(name), dotted((path, step)))
        inner = next((p for p in spellings if p in shapes), spellings[-1]).removeprefix(".")
        arrays |= by_path(part, inner, shapes, (*key, name))
    return arrays
