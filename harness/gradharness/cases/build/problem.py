"""Build the `Problem` that the runner takes, for a case's example or for a variant of it."""

import contextlib
import functools
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gradharness.backends import get_backend
from gradharness.backends.distributed import DISTRIBUTED
from gradharness.backends.protocol import Backend
from gradharness.cases.build.input_values import leaf_of, outline_of
from gradharness.cases.build.loaded_code import LoadedCode, publish_source, snippets_on
from gradharness.cases.errors import Invalid, Key
from gradharness.cases.schema import literals
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.consistency import fits
from gradharness.cases.schema.inputs import ArraySpec, ModuleSpec, StructSpec, walk
from gradharness.cases.schema.ranks import evened
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import GUARDS, lies_in
from gradharness.core.trees import Flat
from gradharness.oracle.thresholds import Tolerance
from gradharness.run.by_design import by_design
from gradharness.run.capture import capture
from gradharness.run.distributed import distributed
from gradharness.run.observe import RunFailed, evaluate
from gradharness.run.problem import Expectation, Function, Policy, Problem

_LARGEST_SCALED = 32  # the size that a dim with no `max` may reach when its scaling is measured


def build_problem(case: Case, backend: Backend, *, seed: int, bug: str | None = None) -> Problem:
    """Build the case's example. Call this, and run the problem, inside `case_settings`.

    Raises `RunFailed` for what the user's code raises, or `CaseError`.
    """
    return ProblemBuilder(case, backend, seed=seed, bug=bug).example()


def resized(case: Case, sizes: Mapping[str, int]) -> Case:
    """Return the case at other sizes, with random values in each array that has a `shape`."""
    dims = case.dims | {n: case.dims[n].model_copy(update={"default": s}) for n, s in sizes.items()}
    drawn = {path: {"value": None} for path, spec in case.arrays.items() if spec.shape is not None}
    return case.with_arrays(drawn).model_copy(update={"dims": dims, "expect": None})


@dataclass(frozen=True)
class _Signature:
    """A cache key, equal for variants of a case that have the same sizes and containers."""

    key: tuple[int | str, ...]
    variant: Case = field(compare=False)


class ProblemBuilder:
    """Runs a case's code once, and then builds problems for any variant of its inputs."""

    def __init__(self, case: Case, backend: Backend, *, seed: int, bug: str | None = None) -> None:
        self.case, self.backend = case, backend
        self.seed = seed if case.seed is None else case.seed
        trusted = backend
        if "numpy" in case.backends and backend.name != "numpy":
            trusted = get_backend("numpy", "cpu")
        publish_source(case, snippets_on(case, backend, bug) + snippets_on(case, trusted, bug))
        with self._located():
            subject = LoadedCode(case, backend, self.seed, bug)
            reference = subject if trusted is backend else LoadedCode(case, trusted, self.seed, bug)
        used = case.written_dims | subject.factory_dims
        self.used_dims = [name for name in case.dims if name in used]
        self._policy = _policy(case, backend, self.seed)
        # A backend keeps compiled code with each function, so draws should share functions.
        self._functions = functools.lru_cache(8)(functools.partial(_functions, subject, reference))

    def example(self) -> Problem:
        problem = self.problem(self.case)
        with self._located():
            expect = _expectation(self.case, problem)
        return replace(problem, policy=replace(problem.policy, expect=expect))

    def problem(self, variant: Case, *, scalable: bool = True, outline: bool = False) -> Problem:
        """Build a variant that has other sizes, arrays or containers, and no `expect`."""
        structs = (s.struct for _, _, s in walk(variant.inputs) if isinstance(s, StructSpec))
        constants = (repr(spec.const) for spec in variant.choices.values())
        signature = _Signature((*variant.sizes.values(), *structs, *constants), variant)
        with self._located():
            functions, module_leaves = self._functions(signature)
            leaves = list(self._leaves(variant, module_leaves, outline))
            policy = replace(self._policy, writes=_written(variant, leaves))
            problem = Problem(functions["f"], functions["reference"], leaves, policy)
            problem = by_design(
                problem, functions.get("derivative_of"), functions.get("added_loss")
            )
            problem = _on_ranks(problem, variant)
        if not scalable:
            return problem
        scaled = [n for n in self.used_dims if not variant.dims[n].loop and n not in variant.ranks]
        return replace(
            problem,
            dims={name: _scaling_sizes(variant, name) for name in scaled},
            resized=lambda dim, size: self.problem(_scaled(variant, dim, size), scalable=False),
            extents={
                name: range(dim.default, dim.max + 1)
                for name in self.used_dims
                if (dim := variant.dims[name]).max is not None
            },
            outlined=lambda to: self.problem(resized(variant, to), scalable=False, outline=True),
        )

    def _leaves(
        self, variant: Case, module_leaves: dict[str, list[Leaf]], outline: bool
    ) -> Iterator[Leaf]:
        for path, key, spec in walk(variant.inputs):
            if isinstance(spec, ModuleSpec):
                yield from module_leaves[path]
            elif isinstance(spec, ArraySpec):
                try:
                    yield (outline_of if outline else leaf_of)(path, spec, variant.sizes, self.seed)
                except Invalid as invalid:
                    raise Invalid(invalid.message, *key, *invalid.key) from None

    @contextlib.contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except Invalid as invalid:
            raise self.case.origin.error(invalid) from None


def _written(case: Case, leaves: Sequence[Leaf]) -> frozenset[str]:
    paths = ["cotangent", *(leaf.path for leaf in leaves)]
    for name in case.writes:
        if not any(lies_in(path, name) for path in paths):
            raise Invalid(f"expected one of {', '.join(paths[:20])}, got {name!r}", "writes")
    return frozenset(path for path in paths if any(lies_in(path, name) for name in case.writes))


def _on_ranks(problem: Problem, case: Case) -> Problem:
    """Run f on the case's ranks. A backend that has none runs it plainly, as the reference."""
    if (mesh := case.mesh) is None or problem.subject.backend.name not in DISTRIBUTED:
        return problem
    try:
        return distributed(problem, mesh)
    except ValueError as error:
        raise Invalid(str(error), "placements") from None


def _scaled(case: Case, dim: str, size: int) -> Case:
    sizes, mesh = case.sizes | {dim: size}, case.mesh
    return resized(case, evened(mesh, case.arrays, sizes, {}) if mesh else sizes)


def _functions(
    ours: LoadedCode, theirs: LoadedCode, signature: _Signature
) -> tuple[dict[str, Function], dict[str, list[Leaf]]]:
    """Return the code's functions by their roles, and the leaves of each `module:` input."""
    variant = signature.variant
    built = ours.modules(variant)
    their_built = built if theirs is ours else theirs.modules(variant)
    module_leaves = {path: capture(flat, ours.backend) for path, flat in built.items()}
    paths = []
    for path, key, spec in walk(variant.inputs):
        if isinstance(spec, ModuleSpec):
            _verify_module(module_leaves[path], their_built[path], (*key, "module"))
            paths += built[path].paths
        elif isinstance(spec, ArraySpec):
            paths.append(path)
    has_parameters = any(leaf.grad for leaves in module_leaves.values() for leaf in leaves)
    if not (has_parameters or any(spec.differentiated for spec in variant.arrays.values())):
        raise Invalid("nothing to differentiate: no module has a parameter", "inputs")
    functions = dict.fromkeys(("f", "reference"), ours.function("f", variant, built, paths))
    if theirs is not ours:
        functions["reference"] = theirs.function("f", variant, their_built, paths)
    for role in filter(theirs.defines, ("reference", "derivative_of", "added_loss")):
        functions[role] = theirs.function(role, variant, their_built, paths)
    return functions, module_leaves


def _verify_module(leaves: Sequence[Leaf], other: Flat, key: Key) -> None:
    ours = {leaf.path: leaf.value.shape for leaf in leaves}
    theirs = {path: tuple(a.shape) for path, a in zip(other.paths, other.arrays, strict=True)}
    if ours != theirs:
        raise Invalid(f"has the arrays {ours}, but {theirs} on numpy, which is the reference", *key)


def _scaling_sizes(case: Case, name: str) -> range:
    """Return the sizes at which the scaling of this dim may be measured."""
    dim = case.runnable(name)
    low = dim.sizes.start
    high = max(_LARGEST_SCALED, 4 * dim.default) if dim.max is None else dim.max

    def fit(size: int) -> bool:
        return fits(case, case.sizes | {name: size})

    # The valid sizes form an interval around the example, so its ends can be found by bisection.
    below, above = range(low, dim.default), range(dim.default + 1, min(high, 2**40) + 1)
    first = low if fit(low) else low + bisect_left(below, True, key=fit)
    last = high if fit(high) else dim.default + bisect_left(above, True, key=lambda n: not fit(n))
    return range(first, last + 1)


def _policy(case: Case, backend: Backend, seed: int) -> Policy:
    rules = case.rules_on(backend.name)
    tolerance = Tolerance(**dict(rules.tolerance or {}))
    guards = {guard: rules.allow[guard] for guard in GUARDS if guard in rules.allow}
    checks, stops = frozenset(rules.checks or ()), rules.allow.get("stop_gradient", 0)
    return Policy(checks, rules.skip, guards, tolerance, seed=seed, stop_gradients=stops)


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
    arrays = literals.by_path(literal, path, shapes, key)
    return {path: (np.array(values) + 0.0).reshape(shapes[path]) for path, values in arrays.items()}


def _output_shapes(problem: Problem) -> dict[str, literals.Shape] | None:
    """Return the shape of each output, or None if f raises, which the runner will report."""
    wide = [leaf.widened() for leaf in problem.leaves]
    for function, leaves in ((problem.reference, wide), (problem.subject, problem.leaves)):
        with contextlib.suppress(RunFailed, Unsupported):
            outputs = evaluate(function, leaves, problem.policy.seed)
            return {output.path: output.info.shape for output in outputs}
    return None
