"""Python's operators in terms of `xp`, for the simulated array and the traced one."""

from numbers import Number
from typing import Any

from gradharness.backends.tape.libraries import OWNER, Function
from gradharness.backends.tape.namespace import xp

ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "ne": "not_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}


class Operators:
    __slots__ = ()
    __hash__: Any = None

    def __divmod__(self, other: Any) -> Any:
        return xp.floor_divide(self, other), xp.remainder(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return xp.floor_divide(other, self), xp.remainder(other, self)


def _binary(apply: Function) -> Function:
    def method(self: Any, other: Any) -> Any:
        # Anything else, such as the user's own wrapper, gets the chance to answer for itself.
        known = OWNER[type(other)] or isinstance(other, float | int | Number | list | tuple)
        return apply(self, other) if known else NotImplemented

    return method


def _define() -> None:
    for operator, name in (ARITHMETIC | COMPARISONS).items():
        setattr(Operators, f"__{operator}__", _binary(getattr(xp, name)))
    for operator, name in ARITHMETIC.items():
        f = getattr(xp, name)
        setattr(Operators, f"__r{operator}__", _binary(lambda x, y, f=f: f(y, x)))
        setattr(Operators, f"__i{operator}__", _binary(lambda x, y, f=f: f(x, y, out=x)))
    for operator, name in UNARY.items():
        setattr(Operators, f"__{operator}__", getattr(xp, name))


_define()
