"""Size expressions such as `2*(n + 1)`, parsed with `ast` and never passed to `eval`."""

import ast
import functools
import operator
import unicodedata
from collections.abc import Callable, Mapping
from typing import TypeAlias

from gradharness.cases import limits
from gradharness.cases.errors import Invalid, shown

Size: TypeAlias = int | str

_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
}


@functools.cache
def dims_in(size: float | str) -> frozenset[str]:
    """Return the dims that a size names. Raise `Invalid` if it is malformed."""
    if not isinstance(size, str):
        return frozenset()
    return frozenset(node.id for node in ast.walk(_parse(size)) if isinstance(node, ast.Name))


def resolve(size: Size, dims: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else _value(_parse(size), dims)


def identifier(name: str) -> str:
    """Normalise a name as Python does, which reads the micro sign as a mu, for example."""
    return unicodedata.normalize("NFKC", name)


@functools.cache
def _parse(size: str) -> ast.expr:
    invalid = Invalid(f"expected a size (integers, dims, + - * and parentheses), got {shown(size)}")
    if len(size) > limits.SIZE_CHARACTERS:
        raise Invalid(f"a size may have at most {limits.SIZE_CHARACTERS} characters")
    try:
        tree = ast.parse(size.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise invalid from None
    for node in ast.walk(tree):
        integer = isinstance(node, ast.Constant) and type(node.value) is int
        if not (integer or type(node) in {ast.Name, ast.Load, ast.BinOp, ast.UnaryOp, *_OPERATORS}):
            raise invalid
    return tree


def _value(node: ast.expr, dims: Mapping[str, int]) -> int:
    match node:
        case ast.Name(name):
            return dims[name]
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, dims))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_value(left, dims), _value(right, dims))
    return int(ast.literal_eval(node))
