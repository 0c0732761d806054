"""Running a function once on its backend, and copying the results."""

import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import compress
from typing import TypeAlias, TypeVar

import numpy as np

from gradharness.backends import using
from gradharness.backends.protocol import (
    Arrays,
    Backend,
    Connection,
    Cotangents,
    FlatFunction,
    Partial,
)
from gradharness.core.dtypes import WIDE, HostArray, is_inexact, round_to
from gradharness.core.errors import HarnessError, Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import Phase, Place
from gradharness.core.results import ArrayInfo, Remark
from gradharness.core.trees import Array
from gradharness.hooking.recorder import Recorder, quiet, report_rule
from gradharness.hooking.widening import is_widened
from gradharness.hooking.write_detection import (
    RuleWrite,
    Snapshot,
    Write,
    changed_since,
    collecting_rule_writes,
)
from gradharness.run.arming import one_pass, watching
from gradharness.run.problem import Function
from gradharness.run.progress import count_run

T = TypeVar("T")

_NOTES: dict[Connection, str] = {
    "waived": "is marked non-differentiable, and was left out of the gradient",
    "detached": "is detached from the inputs, and so passes no gradient back. If that is meant, "
    "leave it out of what f returns",
}


@dataclass(frozen=True)
class Fetched:
    """A copy of an array that a backend produced."""

    path: str
    info: ArrayInfo
    value: HostArray
    sharding: Hashable = None

    def as_leaf(self, values: HostArray) -> Leaf:
        """Return a leaf of these values, with this array's path, dtype and place."""
        value, on_host = round_to(values, self.info.dtype), self.info.device == "cpu"
        place: Place = "host" if on_host else "device"
        return Leaf(self.path, value, self.info.dtype, place, sharding=self.sharding)


# Given the inexact outputs, a cotangent for each; None leaves that output unused.
CotangentMaker: TypeAlias = Callable[[Sequence[Fetched]], Sequence[Leaf | None]]


@dataclass(frozen=True)
class Observation:
    """What one forward and one backward pass gave."""

    inputs: Mapping[str, ArrayInfo]
    outputs: Sequence[Fetched]
    cotangents: Mapping[str, Leaf]  # by the output's path, for the outputs that were used
    gradients: Mapping[str, Fetched]  # by the leaf's path, for each leaf that is differentiated
    overwritten: Sequence[Write]
    rule_writes: Sequence[RuleWrite]  # looked for only in a run that is not watched


def values(arrays: Sequence[Fetched | Leaf] | Mapping[str, Fetched | Leaf]) -> dict[str, HostArray]:
    """Return each array's values, by its path."""
    return {a.path: a.value for a in (arrays.values() if isinstance(arrays, Mapping) else arrays)}


class RunFailed(Exception):
    """The user's code raised `error`."""

    def __init__(self, phase: Phase, error: BaseException) -> None:
        text = "(its message cannot be printed)"
        with suppress(Exception):
            text = str(error)
        super().__init__(f"{type(error).__name__}: {text}")
        self.phase: Phase = phase
        self.error = error


@contextmanager
def blaming(phase: Phase) -> Iterator[None]:
    """Turn whatever the user's code raises inside, `SystemExit` too, into `RunFailed`."""
    try:
        yield
    except (Unsupported, HarnessError, RunFailed):
        raise
    except (Exception, SystemExit) as error:
        raise RunFailed(phase, error) from error


@contextmanager
def evaluating(backend: Backend, leaves: Sequence[Leaf], seed: int) -> Iterator[Arrays]:
    """Yield fresh arrays for the leaves, with the same seed and settings for every run."""
    count_run()
    wide = any(leaf.dtype in WIDE for leaf in leaves)
    with (
        using(backend),
        seeded(seed),
        backend.evaluating(seed, wide=wide),
        backend.on_mesh(leaves),
        np.errstate(all="ignore"),
    ):
        with quiet():
            arrays = [backend.put(leaf) for leaf in leaves]
        with backend.inspector.widening() if is_widened() else nullcontext():
            yield arrays


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python and NumPy, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def fetch(backend: Backend, path: str, array: Array, beside: HostArray | None = None) -> Fetched:
    with quiet():
        # First, since it says best why an array is unfit.
        value = backend.fetch(array) if beside is None else backend.fetch_beside(array, beside)
        return Fetched(path, backend.describe(array), value, backend.sharding_of(array))


def with_fixed_leaves(
    f: FlatFunction, leaves: Sequence[Leaf], arrays: Arrays
) -> tuple[FlatFunction, Arrays]:
    """Return `f` as a function of the differentiated leaves alone, and those leaves' arrays."""
    varying = tuple(leaf.grad for leaf in leaves)
    return Partial(f, arrays, varying), list(compress(arrays, varying))


def evaluate(
    function: Function, leaves: Sequence[Leaf], seed: int, *, inference: bool = False
) -> list[Fetched]:
    """Run the forward pass with no guards, and undifferentiated unless f needs a graph.

    For `inference` f runs eagerly, since a staged program may be the one that differentiates it.
    """
    backend, f = function.backend, function if inference else function.staged

    def undifferentiated(arrays: Arrays) -> Arrays:
        varying = with_fixed_leaves(f, leaves, arrays)[1]
        with backend.undifferentiated(varying, inference=inference):
            return f(arrays)

    def outputs(forward: FlatFunction) -> list[Fetched]:
        def run(arrays: Arrays) -> list[Fetched]:
            return _fetch_outputs(function, forward(arrays))

        return call_on_arrays(backend, leaves, seed, run, "forward")

    try:
        if not (is_widened() and backend.inspector.widens_only_traced):
            return outputs(undifferentiated)
    except RunFailed as failure:
        if not backend.needs_differentiation(failure.error):
            raise
    return outputs(lambda arrays: backend.vjp(*with_fixed_leaves(f, leaves, arrays))[0])


def call_on_arrays(
    backend: Backend, leaves: Sequence[Leaf], seed: int, work: Callable[[Arrays], T], phase: Phase
) -> T:
    """Call `work`, which runs the user's code, on fresh arrays for the leaves, with no guards."""
    with quiet(), evaluating(backend, leaves, seed) as arrays, blaming(phase):
        return work(arrays)


def observe(
    function: Function,
    leaves: Sequence[Leaf],
    cotangents: CotangentMaker,
    seed: int,
    *,
    recorder: Recorder | None = None,
    run_as: FlatFunction | None = None,
    writes: bool = True,
    backward_passes: int = 1,
) -> Observation:
    """Run one forward and one backward pass, with the guards on if there is a `recorder`.

    `run_as` is the form of the function to run, by default its staged one. `writes` looks for
    arrays that were changed in place. All `backward_passes` run over the one graph, from fresh
    copies of the same cotangents, and the last gives the gradients. With none they are zeros.
    """
    backend = function.backend
    vjp = backend.repeatable_vjp if backward_passes > 1 else backend.vjp
    writes = writes and backend.mutable
    rule_writes: list[RuleWrite] = []

    def during(phase: Phase) -> AbstractContextManager[None]:
        if recorder:
            return one_pass(backend, recorder, phase)
        return (
            collecting_rule_writes(rule_writes) if writes and phase == "backward" else nullcontext()
        )

    with ExitStack() as stack:
        stack.enter_context(watching(backend, recorder) if recorder else quiet())
        arrays = stack.enter_context(evaluating(backend, leaves, seed))
        pairs = list(zip(leaves, arrays, strict=True))
        inputs = {leaf.path: backend.describe(array) for leaf, array in pairs}
        snapshots = [Snapshot("input", x.path, x.value, array) for x, array in pairs if not x.state]
        f, primals = with_fixed_leaves(run_as or function.staged, leaves, arrays)

        with blaming("forward"):
            with during("forward"):
                results, pullback = vjp(f, primals)
                backend.synchronize(results)
            outputs = _fetch_outputs(function, results)
        overwritten = (
            changed_since(backend.fetch_beside, snapshots, "forward") if writes and recorder else {}
        )
        snapshots += [
            Snapshot("output", y.path, y.value, a) for y, a in zip(outputs, results, strict=True)
        ]

        given = _cotangents_for(backend, outputs, results, cotangents)
        placed: dict[str, Array] = {}
        returned: Cotangents = [None] * len(primals)
        for _ in range(backward_passes):
            with quiet():
                placed = {path: backend.put(leaf) for path, leaf in given.items()}
            with blaming("backward"), during("backward"):
                returned = pullback([placed.get(output.path) for output in outputs])
                backend.synchronize(returned)
        snapshots += [
            Snapshot("cotangent", path, given[path].value, a) for path, a in placed.items()
        ]

        with blaming("backward"):
            differentiated = [leaf for leaf in leaves if leaf.grad]
            gradients = {
                leaf.path: fetch(backend, leaf.path, array, leaf.value)
                if array is not None
                else Fetched(leaf.path, inputs[leaf.path], np.zeros_like(leaf.value))
                for leaf, array in zip(differentiated, returned, strict=True)
            }
        if writes:
            overwritten = changed_since(backend.fetch_beside, snapshots, "backward") | overwritten
    return Observation(inputs, outputs, given, gradients, list(overwritten.values()), rule_writes)


def _fetch_outputs(function: Function, arrays: Arrays) -> list[Fetched]:
    pairs = zip(function.output_paths, arrays, strict=True)
    return [fetch(function.backend, path, array) for path, array in pairs]


def _cotangents_for(
    backend: Backend, outputs: Sequence[Fetched], arrays: Arrays, cotangents: CotangentMaker
) -> dict[str, Leaf]:
    """Make the cotangents. An output marked non-differentiable gets none, unless all are."""
    inexact = [output for output in outputs if is_inexact(output.info.dtype)]
    connections = {
        output.path: backend.connection(array)
        for output, array in zip(outputs, arrays, strict=True)
        if is_inexact(output.info.dtype)
    }
    if "connected" not in connections.values():
        connections = {}
    for path, connection in connections.items():
        if note := _NOTES.get(connection):
            report_rule(Remark("structure", "note", f"{path} {note}"))
    made = filter(None, cotangents(inexact))
    return {leaf.path: leaf for leaf in made if connections.get(leaf.path) != "waived"}
