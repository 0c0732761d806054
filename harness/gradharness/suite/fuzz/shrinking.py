"""From a draw that fails to the smallest that does."""

import functools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradharness.backends.protocol import Backend
from gradharness.cases.build.problem import ProblemBuilder, build_problem
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_bytes
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.inputs import Dim
from gradharness.cases.schema.sections import Fuzz, code_for
from gradharness.cases.writing import write_case
from gradharness.checks.runner import run
from gradharness.core.dtypes import HostArray, round_to
from gradharness.core.names import CheckName
from gradharness.run.observe import RunFailed
from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.run_draw import failed_checks, judge
from gradharness.suite.fuzz.space import Draw, Filling, Form, Space, within

# The fewer elements a candidate has, the likelier it is to lack the value that fails by chance.
_FEWEST_TRIES, _FEWEST_ELEMENTS_TRIED = 3, 12
_MOST_RUNS = 1000
_READABLE = 256  # elements


class Shrinker:
    def __init__(
        self, builder: ProblemBuilder, space: Space, check: CheckName, deadline: float
    ) -> None:
        self._builder, self._space, self._check, self._deadline = builder, space, check, deadline
        self._runs = 0

    @property
    def exhausted(self) -> bool:
        return self._runs >= _MOST_RUNS or time.monotonic() > self._deadline

    def shrunk(self, draw: Draw) -> Case:
        """First the sizes, layouts and kinds of values, and then the digits."""
        case = self._space.variant(self._smallest(draw))
        for path, spec in case.arrays.items():
            layouts = self._space.layouts[:1] if spec.layout in self._space.layouts[1:] else []
            for key, plainer in (("layout", layouts), ("value", _plainer(case, path))):
                candidates = (case.with_arrays({path: {key: choice}}) for choice in plainer)
                case = next(filter(self._fails, candidates), case)
        return case

    def _smallest(self, failing: Draw) -> Draw:
        space, (sizes, *kinds), (layouts, patterns) = self._space, failing.form, failing.filling
        start = (*sizes, *kinds, *layouts, *patterns)

        @functools.cache
        def witness(point: engine.Point) -> Draw | None:
            if point == start:
                return failing
            form = Form(point[: len(sizes)], *point[len(sizes) : len(sizes) + len(kinds)])
            choices = point[len(sizes) + len(kinds) :]
            draw = Draw(form, Filling(choices[: len(layouts)], choices[len(layouts) :]), 0)
            if self.exhausted or not space.admits(form.sizes):
                return None
            count = max(_FEWEST_TRIES, _FEWEST_ELEMENTS_TRIED // max(math.prod(form.sizes), 1))
            tries = (replace(draw, seed=failing.seed + i) for i in range(count))
            return next((draw for draw in tries if self._fails(space.variant(draw))), None)

        floors = [span[0] for span in space.dims.values()] + [0] * (len(start) - len(sizes))
        least = engine.shrink(start, floors, lambda point: witness(point) is not None)
        return witness(least) or failing

    def _fails(self, case: Case) -> bool:
        if self.exhausted:
            return False
        self._runs += 1
        try:
            return self._check in failed_checks(judge(self._builder, case, only={self._check}))
        except CaseError:  # Rounding has taken the values out of their domain.
            return False


def _plainer(case: Case, path: str) -> Iterator[HostArray | None]:
    """Values that are easier to read, best first. None leaves them to be drawn."""
    spec = case.arrays[path]
    if spec.shape is None or spec.value is None:
        return
    if spec.value.size > _READABLE:
        yield None
    for digits in (0, 1, 2, 3) if spec.inexact else ():
        rounded = round_to(np.round(spec.value + np.float64(0), digits) + 0.0, spec.dtype)
        # A new zero would be a special case of its own, and mislead.
        kept = (within(rounded, spec.bounds(case.sizes)) & (rounded != 0)) | (spec.value == 0)
        if kept.all():
            yield rounded


def standalone(case: Case, backend: Backend, seed: int, check: CheckName) -> str:
    # NumPy stays, as it is the reference.
    backends = [name for name in case.backends if name in {"numpy", backend.name}]
    used = [code_for(case.code, name) for name in backends]
    update = {
        "name": f"{case.name}_{backend.name}_shrunk",
        "description": f"The smallest draw of {case.name} that fails `{check}` on {backend.name}.",
        "named_backends": backends,
        "dims": {name: _admitting_default(dim) for name, dim in case.dims.items()},
        "code": {key: snippet for key, snippet in case.code.items() if snippet in used},
        "overrides": {name: rules for name, rules in case.overrides.items() if name in backends},
        "bugs": {},
        "known": [],
        "fuzz": Fuzz(examples=0),
        "slow": False,
        "seed": seed,
    }
    return write_case(case.model_copy(update=update))


def fails_by_itself(text: str, original: Case, backend: Backend, check: CheckName) -> bool:
    path = original.origin.path
    (case,) = load_bytes(text.encode(), path.with_name(f"{path.stem}-shrunk.yaml"))
    if isinstance(case, CaseError):
        return False
    try:
        return check in failed_checks(run(build_problem(case, backend, seed=0), only={check}))
    except RunFailed:
        return check == "error"


def _admitting_default(dim: Dim) -> Dim:
    """`fuzz: {dims: ...}` may have drawn a size beyond the dim's own bounds."""
    return dim if dim.default in dim.sizes else Dim(default=dim.default, loop=dim.loop)
