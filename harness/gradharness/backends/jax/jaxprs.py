"""Walking a traced program, through its calls, branches and loops."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradharness.backends.jax.stack_frames import site_of
from gradharness.core.source_lines import Site


@dataclass(frozen=True)
class Step:
    """An equation of a jaxpr, at any depth."""

    equation: Any
    outwards: tuple[Any, ...]  # this equation, then each one that it is nested in
    runs: int  # how often it runs; a while loop counts as one iteration

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def site(self) -> Site | None:
        return next(filter(None, (site_of(e.source_info) for e in self.outwards)), None)


def walk(jaxpr: Any, outer: tuple[Any, ...] = (), runs: int = 1) -> Iterator[Step]:
    for equation in jaxpr.eqns:
        step = Step(equation, (equation, *outer), runs)
        yield step
        length = equation.params["length"] if step.name == "scan" else 1
        for body in bodies(equation) if length else ():
            yield from walk(body, step.outwards, runs * length)


def constants(jaxpr: Any) -> Iterator[Any]:
    """Yield what a program closes over, at any depth."""
    for program in (jaxpr, *(body for step in walk(jaxpr) for body in bodies(step.equation))):
        yield from getattr(program, "consts", ())


def bodies(equation: Any) -> list[Any]:
    """Return the programs that an equation runs. A scatter, reduction or kernel counts as none."""
    if equation.primitive.name.startswith(("scatter", "reduce", "pallas_call")):
        return []
    params = equation.params.values()
    values = [item for value in params for item in (value if type(value) is tuple else [value])]
    return [value for value in values if hasattr(value, "eqns")]
