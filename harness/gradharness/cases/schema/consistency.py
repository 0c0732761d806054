"""Validation that involves more than one key of a case."""

import math
import sys
from collections.abc import Mapping

from gradharness.cases import limits
from gradharness.cases.errors import Invalid, Key, unknown
from gradharness.cases.schema import literals
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.inputs import ArraySpec, dims_of, walk
from gradharness.cases.schema.sections import code_for
from gradharness.core.names import OPT_IN
from gradharness.core.ranks import MOST_RANKS

_LARGEST = {
    "float16": 65504.0,
    "bfloat16": 3.38e38,
    "float32": 3.4e38,
    "complex64": 3.4e38,
    "int32": 2**31,
    "int64": 2**63,
}


def verify(case: Case) -> None:
    """Raise `Invalid` for the first inconsistency."""
    for part in (_backends, _inputs, _ranks, _expectation, _bugs, _rules, _fuzz):
        part(case)


def fits(case: Case, dims: Mapping[str, int]) -> bool:
    """Return whether the inputs can be drawn at these sizes."""
    try:
        _verify_at(case, dims)
    except Invalid:
        return False
    return True


def _backends(case: Case) -> None:
    if not case.backends:
        raise Invalid("expected at least one backend", "backends" if case.code else "code")
    for backend in case.backends:
        if not code_for(case.code, backend):
            raise Invalid(f"there is no code for {backend}, and no default", "backends")


def _ranks(case: Case) -> None:
    for name in case.ranks:
        if name not in case.dims:
            raise Invalid(unknown("dim", name, case.dims), "ranks")
    if case.placements and not case.ranks:
        raise Invalid("needs `ranks` too, as in ranks: 2", "placements")
    if (mesh := case.mesh) is not None and not case.modules:
        try:
            mesh.verify_inputs(
                {p: len(s.example_shape(case.sizes)) for p, s in case.arrays.items()}
            )
        except ValueError as error:
            raise Invalid(str(error), "placements") from None


def _inputs(case: Case) -> None:
    paths = set()
    for path, key, spec in walk(case.inputs):
        if path in paths:
            raise Invalid(f"another input has the path {path} too", *key)
        paths.add(path)
        for name, dim in dims_of(spec):
            if dim not in case.dims:
                raise Invalid(unknown("dim", dim, case.dims), *key, name)
        if isinstance(spec, ArraySpec):
            _array(spec, key)
    _verify_at(case, case.sizes)
    if not case.modules and not any(spec.differentiated for spec in case.arrays.values()):
        message = "nothing to differentiate: expected a real or complex array, or a module"
        raise Invalid(message, "inputs")


def _array(spec: ArraySpec, key: Key) -> None:
    if spec.dtype == "bool" and (spec.range or spec.domain == "spd"):
        raise Invalid("does not apply to booleans", *key, "range" if spec.range else "domain")
    if spec.domain == "spd" and not spec.inexact:
        raise Invalid("spd needs a real or complex dtype", *key, "domain")
    if spec.value is None:
        return
    found = literals.shape_of(spec.value)
    if spec.shape is not None and len(found) != len(spec.shape):
        message = f"expected {len(spec.shape)} axes, as `shape` has, got the shape {list(found)}"
        raise Invalid(message, *key, "value")
    for number in literals.elements(spec.value):
        if not _holds(spec, number):
            raise Invalid(f"{spec.dtype} cannot hold {number}", *key, "value")


def _holds(spec: ArraySpec, number: complex) -> bool:
    if spec.dtype == "bool":
        return number in (0, 1)
    if isinstance(number, complex) and "complex" not in spec.dtype:
        return False
    largest = _LARGEST.get(spec.dtype, sys.float_info.max)
    if not spec.inexact:
        return -largest <= number.real < largest and number.real % 1 == 0
    # A little above the largest number still rounds to it.
    return not any(largest * 1.001 < abs(part) < math.inf for part in (number.real, number.imag))


def _verify_at(case: Case, dims: Mapping[str, int]) -> None:
    if not 1 <= math.prod(dims.get(name, 1) for name in case.ranks) <= MOST_RANKS:
        raise Invalid(f"expected from 1 to {MOST_RANKS} ranks", "ranks")
    total = 0
    for _, key, spec in walk(case.inputs):
        if not isinstance(spec, ArraySpec):
            continue
        shape = spec.drawn_shape(dims)
        if any(size < 0 for size in shape):
            raise Invalid(f"expected sizes of 0 or more, got {list(shape)}", *key, "shape")
        total += math.prod(max(size, 1) for size in shape)
        if total > limits.ELEMENTS:
            raise Invalid(
                f"the inputs may hold at most {limits.ELEMENTS:,} elements", *key, "shape"
            )
        if spec.domain:
            _matrices(spec, shape, (*key, "domain"))
            _matrices(spec, spec.example_shape(dims), (*key, "domain"))
        if (bounds := spec.bounds(dims)) and 0 not in shape:
            _range(spec, *bounds, (*key, "range"))


def _matrices(spec: ArraySpec, shape: literals.Shape, key: Key) -> None:
    square = spec.domain in {"symmetric", "spd"}
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        wanted = "square matrices" if square else "matrices"
        raise Invalid(f"{spec.domain} needs {wanted}, but the shape is {list(shape)}", *key)


def _range(spec: ArraySpec, low: float, high: float, key: Key) -> None:
    if low >= high or (not spec.inexact and math.ceil(low) >= high):
        raise Invalid(f"no {spec.dtype} lies in [{low}, {high}), where high is exclusive", *key)
    if max(-low, high) > _LARGEST.get(spec.dtype, sys.float_info.max / 2):
        raise Invalid(f"{spec.dtype} cannot hold [{low}, {high})", *key)
    if spec.domain == "spd" and high <= 0:
        raise Invalid("spd needs room for a positive diagonal", *key)


def _expectation(case: Case) -> None:
    if case.expect is None or case.modules:  # A module's leaves are known only once it is built.
        return
    arrays = case.arrays.items()
    shapes = {path: spec.example_shape(case.sizes) for path, spec in arrays if spec.differentiated}
    literals.by_path(case.expect.grad, "", shapes, ("expect", "grad"))


def _bugs(case: Case) -> None:
    for name, bug in case.bugs.items():
        for backend in bug.backends or ():
            if not code_for(bug.code, backend):
                raise Invalid(f"the bug has no code for {backend}", "bugs", name, "backends")
        if not (backends := case.bug_backends(name)):
            message = f"applies to none of the case's backends ({', '.join(case.backends)})"
            raise Invalid(message, "bugs", name)
        if not any(
            check not in rules.skip and (check not in OPT_IN or check in (rules.checks or ()))
            for rules in map(case.rules_on, backends)
            for check in bug.caught_by
        ):
            message = "the case does not run this check: see its `checks` and `skip`"
            raise Invalid(message, "bugs", name, "caught_by")


def _rules(case: Case) -> None:
    overrides = ((("overrides", backend), rules) for backend, rules in case.overrides.items())
    for key, rules in [((), case), *overrides]:
        if "error" in rules.skip:
            raise Invalid("cannot be skipped: use `known`", *key, "skip", "error")
    for i, known in enumerate(case.known):
        if not known.check:
            raise Invalid("expected at least one check", "known", i, "check")
    for name in case.requires:
        if not all(part.isidentifier() for part in name.split(".")):
            message = f"expected cuda or a name that can be imported, got {name!r}"
            raise Invalid(message, "requires")


def _fuzz(case: Case) -> None:
    for name in case.fuzz.dims:
        if name not in case.dims:
            raise Invalid(unknown("dim", name, case.dims), "fuzz", "dims", name)
        if not case.fuzzed_sizes(name):
            raise Invalid("leaves no size to draw", "fuzz", "dims", name)
    for key in ("layouts", "values", "dtypes", "containers"):
        if getattr(case.fuzz, key) == []:
            raise Invalid("expected at least one", "fuzz", key)
    for check in case.fuzz.checks or ():
        if not any(check in (case.rules_on(backend).checks or ()) for backend in case.backends):
            raise Invalid(f"{check} is not among the case's own `checks`", "fuzz", "checks")
    if case.fuzz.dtypes and case.modules:
        raise Invalid("a module's dtype is set by its factory: use a matrix", "fuzz", "dtypes")
    for dtype in case.fuzz.dtypes or ():
        if "float" not in dtype and "complex" not in dtype:
            raise Invalid(f"expected real or complex dtypes, got {dtype}", "fuzz", "dtypes")
