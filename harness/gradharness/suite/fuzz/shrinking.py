"""Shrink a failing draw, and write the result as a case file that needs nothing else."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gradharness.cases.build.problem import ProblemBuilder, build_problem
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_bytes
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.inputs import Dim
from gradharness.cases.schema.sections import Fuzz, code_for
from gradharness.cases.writing import write_case
from gradharness.checks.runner import run
from gradharness.core.dtypes import HostArray, round_to
from gradharness.core.findings import fault_of
from gradharness.core.names import CheckName
from gradharness.core.results import FuzzReport, Result
from gradharness.report.verdict import newly_failed_checks
from gradharness.run.observe import RunFailed
from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.run_draw import blames_code, run_draw
from gradharness.suite.fuzz.space import Contents, Draw, Signature, Space, within

# A small candidate may lack the failing value by chance, so it is tried with more seeds.
_FEWEST_TRIES, _FEWEST_ELEMENTS_TRIED = 3, 12
_MOST_RUNS = 1000
_READABLE = 256  # elements; a larger array is left out of the file if random values fail too


class Shrinker:
    def __init__(
        self,
        builder: ProblemBuilder,
        space: Space,
        check: CheckName,
        deadline: float,
        accept: Callable[[Result], Result],
    ) -> None:
        self._builder, self._space, self._check, self._deadline = builder, space, check, deadline
        self._accept, self._runs = accept, 0

    @property
    def _exhausted(self) -> bool:
        return self._runs >= _MOST_RUNS or time.monotonic() > self._deadline

    def report(self, draw: Draw, result: Result, report: FuzzReport) -> Result:
        """Return the result of the smallest failing draw, with that draw as a case."""
        builder, case, smallest = self._builder, self._space.variant(draw), self._shrunk(draw)
        notes = ["shrinking was cut short"] if self._exhausted else []
        # Shrinking ran only one check, and a flaky failure may not come back.
        if self._is_same_failure(again := run_draw(builder, smallest, final=True)):
            case, result = smallest, again
        text = _standalone(case, builder.backend.name, builder.seed, self._check)
        if not self._fails_by_itself(text):
            notes.append("the shrunk case did not fail when run by itself")
        parts = [f"{dim}={case.sizes[dim]}" for dim in builder.used_dims]
        parts += [f"{path}={spec.const!r}" for path, spec in case.choices.items()]
        parts += [
            f"{path} {a.layout}" for path, a in case.arrays.items() if a.layout != "contiguous"
        ]
        summary = f"shrunk to {', '.join(parts) or 'the values in the shrunk case'}"
        reason = "; ".join([f"draw {report.draws} failed", summary, *notes])
        return replace(result, reason=reason, fuzz=replace(report, shrunk_case=text))

    def _shrunk(self, draw: Draw) -> Case:
        """Shrink the sizes, layouts and kinds of values, and then round the numbers."""
        case = self._space.variant(self._smallest(draw))
        for path, spec in case.arrays.items():
            layouts = self._space.layouts[:1] if spec.layout in self._space.layouts[1:] else []
            for key, choices in (("layout", layouts), ("value", _simpler_values(case, path))):
                candidates = (case.with_arrays({path: {key: choice}}) for choice in choices)
                case = next(filter(self._fails, candidates), case)
        return case

    def _smallest(self, failing: Draw) -> Draw:
        space, (sizes, *kinds), (layouts, patterns) = (
            self._space,
            failing.signature,
            failing.contents,
        )
        start = (*sizes, *kinds, *layouts, *patterns)

        @functools.cache
        def failing_draw_at(point: engine.Point) -> Draw | None:
            if point == start:
                return failing
            signature = Signature(point[: len(sizes)], *point[len(sizes) : len(sizes) + len(kinds)])
            choices = point[len(sizes) + len(kinds) :]
            draw = Draw(signature, Contents(choices[: len(layouts)], choices[len(layouts) :]), 0)
            if self._exhausted or not space.admits(signature.sizes):
                return None
            count = max(_FEWEST_TRIES, _FEWEST_ELEMENTS_TRIED // max(math.prod(signature.sizes), 1))
            tries = (replace(draw, seed=failing.seed + i) for i in range(count))
            return next((draw for draw in tries if self._fails(space.variant(draw))), None)

        floors = [span[0] for span in space.dims.values()] + [0] * (len(start) - len(sizes))
        least = engine.shrink(start, floors, lambda point: failing_draw_at(point) is not None)
        return failing_draw_at(least) or failing

    def _fails(self, case: Case) -> bool:
        if self._exhausted:
            return False
        self._runs += 1
        try:
            return self._is_same_failure(run_draw(self._builder, case, only={self._check}))
        except CaseError:  # Rounding has taken the values out of their domain.
            return False

    def _fails_by_itself(self, text: str) -> bool:
        original, backend = self._builder.case, self._builder.backend
        try:
            case = reloaded(text, original, f"{original.origin.path.stem}-shrunk.yaml")
            return self._is_same_failure(run(build_problem(case, backend, seed=0), {self._check}))
        except CaseError:
            return False
        except RunFailed as failure:
            return self._check == "error" and fault_of(failure) == "code"

    def _is_same_failure(self, result: Result) -> bool:
        return blames_code(result) and self._check in newly_failed_checks(self._accept(result))


def _simpler_values(case: Case, path: str) -> Iterator[HostArray | None]:
    """Yield values that are easier to read, best first. None stands for random ones."""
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


def _standalone(case: Case, backend: str, seed: int, check: CheckName) -> str:
    # NumPy stays, as it is the reference.
    backends = [name for name in case.backends if name in {"numpy", backend}]
    used = [code_for(case.code, name) for name in backends]
    update = {
        "name": f"{case.name}_{backend}_shrunk",
        "description": f"The smallest draw of {case.name} that fails `{check}` on {backend}.",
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


def reloaded(text: str, beside: Case, file_name: str) -> Case:
    """Load generated text as if from a file beside a case, so that the same imports work."""
    (case,) = load_bytes(text.encode(), beside.origin.path.with_name(file_name))
    if isinstance(case, CaseError):
        raise case
    return case


def _admitting_default(dim: Dim) -> Dim:
    """Drop the dim's bounds if `fuzz: {dims: ...}` has drawn a size outside them."""
    return dim if dim.default in dim.sizes else Dim(default=dim.default, loop=dim.loop)
