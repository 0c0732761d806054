"""A program being written: its leaves, its lines, and what is known of each variable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hypothesis import strategies as st

from gradharness.core.names import Place

T = TypeVar("T")
Shape = tuple[int, ...]

MAX_RANK = 3
_SIZES = (2, 1, 3, 0, 4, 5)  # in the order that shrinking prefers


@dataclass(frozen=True)
class Variable:
    name: str
    shape: Shape
    place: Place
    dtype: str


@dataclass
class Draft:
    draw: st.DrawFn
    leaves: list[Variable] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def choose(self, options: Sequence[T]) -> T:
        return self.draw(st.sampled_from(options))

    def size(self) -> int:
        return self.choose(_SIZES)

    def shape(self) -> Shape:
        return tuple(self.size() for _ in range(self.choose((1, 0, 2, MAX_RANK))))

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
        """A new variable, which is as `like` in whatever is not given."""
        name = f"v{len(self.variables) - len(self.leaves)}"
        self.lines.append(f"{name} = {expression}")
        shape = like.shape if shape is None else shape
        self.variables.append(Variable(name, shape, place or like.place, like.dtype))
        return self.variables[-1]

    def partner(self, of: Variable, fits: Callable[[Shape], bool], fresh: Shape) -> Variable:
        """A second operand, brought beside `of`: a variable that fits, or a leaf shaped `fresh`."""
        candidates = [variable for variable in self.variables if fits(variable.shape)]
        other = self.choose([*reversed(candidates), None]) or self.leaf(fresh)
        text = other.name if other.place == of.place else f"to_{of.place}({other.name})"
        if other.dtype != of.dtype:
            text = f"xp.astype({text}, {of.name}.dtype)"
        return Variable(text, other.shape, of.place, of.dtype)
