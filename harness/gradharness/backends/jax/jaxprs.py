"""Walking a traced program, through its calls, branches and loops."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradharness.backends.jax.callers import is_backward, site_of
from gradharness.core.source_lines import Site


@dataclass(frozen=True)
class Step:
    """An equation, and the equations that it is nested in."""

    equation: Any
    outer: "Step | None"
    turns: int  # how often it runs; a while loop counts as one turn

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def site(self) -> Site | None:
        sites = (site_of(step.equation.source_info.traceback) for step in self._outwards())
        return next(filter(None, sites), None)

    @property
    def backward(self) -> bool:
        return any(is_backward(step.equation.source_info.name_stack) for step in self._outwards())

    @property
    def conditional(self) -> bool:
        return any(step.name == "cond" for step in self._outwards())

    def within(self, scope: str) -> bool:
        stacks = (step.equation.source_info.name_stack.stack for step in self._outwards())
        return any(entry.name == scope for stack in stacks for entry in stack)

    def _outwards(self) -> Iterator["Step"]:
        step: Step | None = self
        while step is not None:
            yield step
            step = step.outer


def walk(jaxpr: Any, outer: Step | None = None, turns: int = 1) -> Iterator[Step]:
    for equation in jaxpr.eqns:
        step = Step(equation, outer, turns)
        yield step
        length = equation.params["length"] if step.name == "scan" else 1
        for body in bodies(equation) if length else ():
            yield from walk(body, step, turns * length)


def constants(jaxpr: Any) -> Iterator[Any]:
    """What a program closes over, at any depth."""
    for program in (jaxpr, *(body for step in walk(jaxpr) for body in bodies(step.equation))):
        yield from getattr(program, "consts", ())


def bodies(equation: Any) -> list[Any]:
    """The programs that an equation runs. A kernel is one operation, as is a reduction."""
    if equation.primitive.name.startswith(("scatter", "reduce", "pallas_call")):
        return []
    params = equation.params.values()
    values = [item for value in params for item in (value if type(value) is tuple else [value])]
    return [value for value in values if hasattr(value, "eqns")]
