"""From a case to the `Problem` that the runner takes."""

import contextlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradharness.backends import get_backend
from gradharness.backends.protocol import Backend
from gradharness.cases.build.input_values import leaf_of
from gradharness.cases.build.loaded_code import LoadedCode, publish_source, snippets_on
from gradharness.cases.errors import Invalid, Key
from gradharness.cases.schema import literals
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.consistency import fits
from gradharness.cases.schema.inputs import ArraySpec, ModuleSpec, StructSpec, walk
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.trees import Flat
from gradharness.oracle.thresholds import Tolerance
from gradharness.run.capture import capture
from gradharness.run.observe import RunFailed, evaluate
from gradharness.run.problem import Expectation, Function, Policy, Problem

_ROOM_TO_GROW = 32  # the size that a dim with no `max` may reach when its scaling is measured
_FRAMES_KEPT = 8


def build_problem(case: Case, backend: Backend, *, seed: int, bug: str | None = None) -> Problem:
    """The case's example. Call it, and run the problem, within `sides.surroundings`.

    Raises `RunFailed` for what the user's code raises, or `CaseError`.
    """
    return ProblemBuilder(case, backend, seed=seed, bug=bug).example()


def resized(case: Case, sizes: Mapping[str, int]) -> Case:
    """The case at other sizes, with every array drawn that has a `shape` to draw."""
    dims = case.dims | {n: case.dims[n].model_copy(update={"default": s}) for n, s in sizes.items()}
    drawn = {path: {"value": None} for path, spec in case.arrays.items() if spec.shape is not None}
    return case.with_arrays(drawn).model_copy(update={"dims": dims, "expect": None})


@dataclass(frozen=True)
class _Frame:
    """What depends on the sizes and the containers alone, and so serves many draws."""

    subject: Function
    reference: Function
    module_leaves: dict[str, list[Leaf]]


class ProblemBuilder:
    """Runs a case's code once, and then poses the case and any variant of its inputs."""

    def __init__(self, case: Case, backend: Backend, *, seed: int, bug: str | None = None) -> None:
        self.case, self.backend = case, backend
        self.seed = seed if case.seed is None else case.seed
        trusted = backend
        if "numpy" in case.backends and backend.name != "numpy":
            trusted = get_backend("numpy", "cpu" if backend.device == "cpu" else "sim")
        publish_source(case, snippets_on(case, backend, bug) + snippets_on(case, trusted, bug))
        with self._located():
            self._subject = self._reference = LoadedCode(case, backend, self.seed, bug)
            if trusted is not backend:
                self._reference = LoadedCode(case, trusted, self.seed, bug)
        used = case.written_dims | self._subject.factory_dims
        self.used_dims = [name for name in case.dims if name in used]
        self._policy = _policy(case, backend, self.seed)
        self._frames: dict[Any, _Frame] = {}

    def example(self) -> Problem:
        problem = self.problem(self.case)
        with self._located():
            expect = _expectation(self.case, problem)
        return replace(problem, policy=replace(problem.policy, expect=expect))

    def problem(self, variant: Case, *, scalable: bool = True) -> Problem:
        """A variant has other sizes, arrays or containers. Nothing is expected of it."""
        with self._located():
            frame = self._frame(variant)
            leaves = list(self._leaves(variant, frame.module_leaves))
        problem = Problem(frame.subject, frame.reference, leaves, self._policy)
        if not scalable:
            return problem
        return replace(
            problem,
            dims={n: _room(variant, n) for n in self.used_dims if not variant.dims[n].loop},
            resized=lambda dim, size: self.problem(resized(variant, {dim: size}), scalable=False),
        )

    def _leaves(self, variant: Case, module_leaves: dict[str, list[Leaf]]) -> Iterator[Leaf]:
        for path, key, spec in walk(variant.inputs):
            if isinstance(spec, ModuleSpec):
                yield from module_leaves[path]
            elif isinstance(spec, ArraySpec):
                try:
                    yield leaf_of(path, spec, variant.sizes, self.seed)
                except Invalid as fault:
                    raise Invalid(fault.complaint, *key, *fault.key) from None

    def _frame(self, variant: Case) -> _Frame:
        # A backend keeps what it has compiled with the function, so functions are used again.
        structs = (s.struct for _, _, s in walk(variant.inputs) if isinstance(s, StructSpec))
        key = (*variant.sizes.values(), *structs)
        frame = self._frames.pop(key) if key in self._frames else self._new_frame(variant)
        self._frames[key] = frame
        if len(self._frames) > _FRAMES_KEPT:
            del self._frames[next(iter(self._frames))]
        return frame

    def _new_frame(self, variant: Case) -> _Frame:
        ours, theirs = self._subject, self._reference
        built = ours.modules(variant)
        twins = built if theirs is ours else theirs.modules(variant)
        module_leaves = {path: capture(flat, ours.backend) for path, flat in built.items()}
        paths = []
        for path, key, spec in walk(variant.inputs):
            if isinstance(spec, ModuleSpec):
                _verify_module(module_leaves[path], twins[path], (*key, "module"))
                paths += built[path].paths
            elif isinstance(spec, ArraySpec):
                paths.append(path)
        has_parameters = any(leaf.grad for leaves in module_leaves.values() for leaf in leaves)
        if not (has_parameters or any(spec.differentiated for spec in variant.arrays.values())):
            raise Invalid("nothing to differentiate: no module has a parameter", "inputs")
        subject = reference = ours.function("f", variant, built, paths)
        if theirs.has_reference or theirs is not ours:
            role = "reference" if theirs.has_reference else "f"
            reference = theirs.function(role, variant, twins, paths)
        return _Frame(subject, reference, module_leaves)

    @contextlib.contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except Invalid as fault:
            raise self.case.origin.error(fault) from None


def _verify_module(leaves: Sequence[Leaf], twin: Flat, key: Key) -> None:
    ours = {leaf.path: leaf.value.shape for leaf in leaves}
    theirs = {path: tuple(a.shape) for path, a in zip(twin.paths, twin.arrays, strict=True)}
    if ours != theirs:
        raise Invalid(f"has the arrays {ours}, but {theirs} on numpy, which is the reference", *key)


def _room(case: Case, name: str) -> range:
    """The sizes at which the scaling of this dim may be measured."""
    dim = case.dims[name]
    low = dim.sizes.start
    high = max(_ROOM_TO_GROW, 4 * dim.default) if dim.max is None else dim.max

    def fit(size: int) -> bool:
        return fits(case, case.sizes | {name: size})

    # The example fits, and the sizes that do lie together.
    below, above = range(low, dim.default), range(dim.default + 1, min(high, 2**40) + 1)
    first = low if fit(low) else low + bisect_left(below, True, key=fit)
    last = high if fit(high) else dim.default + bisect_left(above, True, key=lambda n: not fit(n))
    return range(first, last + 1)


def _policy(case: Case, backend: Backend, seed: int) -> Policy:
    rules = case.rules_on(backend.name)
    tolerance = Tolerance(**dict(rules.tolerance or {}))
    return Policy(frozenset(rules.checks or ()), rules.skip, rules.allow, tolerance, seed=seed)


def _expectation(case: Case, problem: Problem) -> Expectation:
    if case.expect is None:
        return Expectation()
    shapes = {leaf.path: leaf.value.shape for leaf in problem.leaves if leaf.grad}
    grad = _arrays(case.expect.grad, "", shapes, ("expect", "grad"))
    if case.expect.value is None or (outputs := _output_shapes(problem)) is None:
        return Expectation(grad=grad)
    return Expectation(_arrays(case.expect.value, "output", outputs, ("expect", "value")), grad)


def _arrays(
    literal: Any, path: str, shapes: Mapping[str, literals.Shape], key: Key
) -> dict[str, HostArray]:
    shared = literals.by_path(literal, path, shapes, key)
    return {path: (np.array(values) + 0.0).reshape(shapes[path]) for path, values in shared.items()}


def _output_shapes(problem: Problem) -> dict[str, literals.Shape] | None:
    """None if the function does not run, which the runner is about to report."""
    wide = [leaf.widened() for leaf in problem.leaves]
    for function, leaves in ((problem.reference, wide), (problem.subject, problem.leaves)):
        with contextlib.suppress(RunFailed, Unsupported):
            outputs = evaluate(function, leaves, problem.policy.seed)
            return {output.path: output.info.shape for output in outputs}
    return None
