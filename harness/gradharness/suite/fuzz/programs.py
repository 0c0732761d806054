"""Generate short programs that are valid on every backend, as the `inputs` and `code` of a case."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from hypothesis import strategies as st

from gradharness.core.names import Place

T = TypeVar("T")
Shape = tuple[int, ...]

_MAX_RANK = 3
_SIZES = (2, 1, 3, 0, 4, 5)  # in the order that shrinking prefers

# How to pack two arrays, and how to get each back.
_STRUCTS = (
    ("({}, {})", "[0]", "[1]"),
    ("[{}, {}]", "[0]", "[1]"),
    ("dict(a={}, b={})", "['a']", "['b']"),
    ("Pair({}, {})", ".a", ".b"),
    ("Named({}, {})", ".a", ".b"),
    ("Pair([{}], dict(b={}))", ".a[0]", ".b['b']"),
)

# Definitions that go before `f` if it uses their name.
_HELPERS = {
    "Pair": "@dataclasses.dataclass\nclass Pair:\n    a: object\n    b: object\n",
    "Named": "Named = collections.namedtuple('Named', 'a b')\n",
    "through_rule": (
        "@custom_vjp\ndef through_rule(tree):\n    return tree\n\n"
        "@through_rule.backward\ndef _(g, tree):\n    return g\n"
    ),
}
_MAX_STEPS = 8
_LAYOUTS = ("contiguous", "contiguous", "transposed", "strided")


@dataclass(frozen=True)
class Variable:
    name: str
    shape: Shape
    place: Place
    dtype: str


@dataclass
class Draft:
    """A program being generated: its inputs, its lines and its variables."""

    draw: st.DrawFn
    leaves: list[Variable] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def choose(self, options: Sequence[T]) -> T:
        return self.draw(st.sampled_from(options))

    def size(self) -> int:
        return self.choose(_SIZES)

    def shape(self) -> Shape:
        return tuple(self.size() for _ in range(self.choose((1, 0, 2, _MAX_RANK))))

    def leaf(self, shape: Shape) -> Variable:
        places: tuple[Place, ...] = ("device", "host")
        dtype = self.choose(("float32", "float32", "float32", "float64"))
        self.leaves.append(Variable(f"x{len(self.leaves)}", shape, self.choose(places), dtype))
        self.variables.append(self.leaves[-1])
        return self.leaves[-1]

    def let(
        self,
        expression: str,
        like: Variable,
        shape: Shape | None = None,
        place: Place | None = None,
    ) -> Variable:
        """Add an assignment. The new variable's shape, place and dtype default to `like`'s."""
        name = f"v{len(self.variables) - len(self.leaves)}"
        self.lines.append(f"{name} = {expression}")
        shape = like.shape if shape is None else shape
        self.variables.append(Variable(name, shape, place or like.place, like.dtype))
        return self.variables[-1]

    def second_operand(self, of: Variable, fits: Callable[[Shape], bool], fresh: Shape) -> Variable:
        """Return a variable whose shape `fits`, or a new leaf, in the place and dtype of `of`."""
        candidates = [variable for variable in self.variables if fits(variable.shape)]
        other = self.choose([*reversed(candidates), None]) or self.leaf(fresh)
        text = other.name if other.place == of.place else f"to_{of.place}({other.name})"
        if other.dtype != of.dtype:
            text = f"xp.astype({text}, {of.name}.dtype)"
        return Variable(text, other.shape, of.place, of.dtype)


def _move(draft: Draft, x: Variable) -> None:
    there: Place = "host" if x.place == "device" else "device"
    draft.let(f"to_{there}({x.name})", x, place=there)


def _elementwise(draft: Draft, x: Variable) -> None:
    draft.let(draft.choose(("2 * {}", "xp.tanh({})", "xp.sin({})", "-{}")).format(x.name), x)


def _broadcast(draft: Draft, x: Variable) -> None:
    kept = x.shape[draft.choose(range(len(x.shape) + 1)) :]
    fresh = tuple(draft.size() if n == 1 else draft.choose((n, 1)) for n in kept)
    other = draft.second_operand(x, lambda shape: _broadcastable(shape, x.shape), fresh)
    shape = np.broadcast_shapes(x.shape, other.shape)
    draft.let(f"{x.name} {draft.choose('+*-')} {other.name}", x, shape)


def _broadcastable(a: Shape, b: Shape) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(reversed(a), reversed(b), strict=False))


def _reduce(draft: Draft, x: Variable) -> None:
    axis, keep = draft.choose((None, *range(len(x.shape)))), draft.choose((False, True))
    reduced = range(len(x.shape)) if axis is None else [axis]
    # An empty array has a sum, but no mean and no maximum.
    name = draft.choose(("sum", "mean", "max") if all(x.shape) else ("sum",))
    shape = [1 if i in reduced else n for i, n in enumerate(x.shape) if keep or i not in reduced]
    draft.let(f"xp.{name}({x.name}, axis={axis}, keepdims={keep})", x, tuple(shape))


def _reshape(draft: Draft, x: Variable) -> None:
    size = math.prod(x.shape)
    shapes = [(size,), x.shape[::-1], (1, size), (size, 1, 1), *([()] if size == 1 else [])]
    shapes += [(n, size // n) for n in (2, 3) if size % n == 0]
    shape = draft.choose(shapes)
    draft.let(f"xp.reshape({x.name}, {shape})", x, shape)


def _transpose(draft: Draft, x: Variable) -> None:
    axes = (*range(1, len(x.shape)), 0)
    draft.let(f"xp.permute_dims({x.name}, {axes})", x, tuple(x.shape[i] for i in axes))


def _slice(draft: Draft, x: Variable) -> None:
    axis = draft.choose(range(len(x.shape)))
    n = x.shape[axis]
    start, step = draft.choose(range(n + 1)), draft.choose((1, 2))
    stop = draft.choose(range(n, start - 1, -1))
    shape = _resized(x.shape, axis, len(range(start, stop, step)))
    draft.let(_indexed(x, axis, f"{start}:{stop}:{step}"), x, shape)


def _row(draft: Draft, x: Variable) -> None:
    """Index with an integer, unless that would take a single element of a device array."""
    axis = draft.choose(range(len(x.shape)))
    if not x.shape[axis] or (len(x.shape) == 1 and x.place == "device"):
        _slice(draft, x)
    else:
        index = draft.choose(range(x.shape[axis])) - draft.choose((0, x.shape[axis]))
        draft.let(_indexed(x, axis, str(index)), x, x.shape[:axis] + x.shape[axis + 1 :])


def _chunk(draft: Draft, x: Variable) -> None:
    axis = draft.choose(range(len(x.shape)))
    n = x.shape[axis]
    cut = draft.choose((n // 2, *range(n + 1)))
    parts = f"[{_indexed(x, axis, f'0:{cut}')}, {_indexed(x, axis, f'{cut}:{n}')}]"
    name = _struct(draft, draft.choose(("{}", "through_rule({})")).format(parts))
    for index, size in enumerate((cut, n - cut)):
        draft.let(f"{name}[{index}]", x, _resized(x.shape, axis, size))


def _concat(draft: Draft, x: Variable) -> None:
    axis = draft.choose(range(len(x.shape)))

    def fits(shape: Shape) -> bool:
        return len(shape) == len(x.shape) and _resized(shape, axis, x.shape[axis]) == x.shape

    other = draft.second_operand(x, fits, _resized(x.shape, axis, draft.size()))
    shape = _resized(x.shape, axis, x.shape[axis] + other.shape[axis])
    draft.let(f"xp.concat([{x.name}, {other.name}], axis={axis})", x, shape)


def _stack(draft: Draft, x: Variable) -> None:
    other = draft.second_operand(x, x.shape.__eq__, x.shape)
    draft.let(f"xp.stack([{x.name}, {other.name}])", x, (2, *x.shape))


def _matmul(draft: Draft, x: Variable) -> None:
    inner = x.shape[-1]
    fresh = draft.choose(((inner, draft.size()), (inner,)))
    other = draft.second_operand(x, lambda shape: len(shape) in (1, 2) and shape[0] == inner, fresh)
    draft.let(f"{x.name} @ {other.name}", x, x.shape[:-1] + other.shape[1:])


def _pack(draft: Draft, x: Variable) -> None:
    """Pack two arrays into a struct, perhaps move it or pass it through a rule, and unpack it."""
    other = draft.choose([*reversed(draft.variables), None]) or draft.leaf(draft.shape())
    packing, *accessors = draft.choose(_STRUCTS)
    routes: dict[str, Place | None] = {
        "{}": None,
        "through_rule({})": None,
        "to_host({})": "host",
        "to_device({})": "device",
    }
    route = draft.choose(list(routes))
    name = _struct(draft, route.format(packing.format(other.name, x.name)))
    for variable, accessor in zip((other, x), accessors, strict=True):
        draft.let(name + accessor, variable, place=routes[route])


def _struct(draft: Draft, expression: str) -> str:
    name = f"s{len(draft.lines)}"
    draft.lines.append(f"{name} = {expression}")
    return name


def _indexed(x: Variable, axis: int, index: str) -> str:
    return f"{x.name}[{', '.join(index if i == axis else ':' for i in range(len(x.shape)))}]"


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


Step = Callable[[Draft, Variable], None]


def _steps_for(x: Variable) -> list[Step]:
    steps: list[Step] = [_elementwise, _move, _broadcast, _reduce, _reshape, _pack]
    if x.shape:
        steps += [_slice, _row, _chunk, _concat, _matmul, _transpose]
    if len(x.shape) < _MAX_RANK:
        steps.append(_stack)
    return steps


@st.composite
def programs(draw: st.DrawFn) -> dict[str, Any]:
    draft = Draft(draw)
    draft.leaf(draft.shape())
    for _ in range(_MAX_STEPS):
        # Mostly the newest variable, so that steps build on one another.
        x = draft.choose([*draft.variables[-1:] * len(draft.variables), *draft.variables])
        draft.choose(_steps_for(x))(draft, x)
        if not draft.choose((False, *[True] * 5)):
            break
    outputs = dict.fromkeys([draft.variables[-1].name, draft.choose(draft.variables[::-1]).name])
    inputs, unpacking = _arguments(draft)
    body = "\n".join([*unpacking, *draft.lines, f"return {', '.join(outputs)}"])
    function = f"def f({', '.join(inputs)}):\n{textwrap.indent(body, '    ')}\n"
    return {"inputs": inputs, "code": _with_imports_and_helpers(function)}


def _arguments(draft: Draft) -> tuple[dict[str, Any], list[str]]:
    """Return the `inputs`, separate or in one struct, and the lines that unpack the struct."""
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


def _with_imports_and_helpers(function: str) -> str:
    code = "\n".join([*(text for name, text in _HELPERS.items() if name in function), function])
    imports = [f"import {module}" for module in ("collections", "dataclasses") if module in code]
    if ours := sorted(set(re.findall(r"custom_vjp|to_device|to_host", code))):
        imports.append(f"from gradharness import {', '.join(ours)}")
    return "\n".join([*imports, "", code]).lstrip()
