"""Running a function on its backend, and bringing what happened back as plain data."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import compress
from typing import TypeAlias

import numpy as np

from gradharness.backends import using
from gradharness.backends.protocol import Arrays, Backend, Connection, FlatFunction, Partial
from gradharness.core.dtypes import WIDE, HostArray, is_inexact, round_to
from gradharness.core.errors import HarnessError, Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import Phase
from gradharness.core.results import ArrayInfo, Remark
from gradharness.core.trees import Array
from gradharness.hooking.recorder import Recorder, quiet, report_rule
from gradharness.hooking.write_detection import (
    Loan,
    RuleWrite,
    Write,
    noting_rule_writes,
    writes_to,
)
from gradharness.run.problem import Function
from gradharness.run.watching import one_pass, watching

_NOTES: dict[Connection, str] = {
    "waived": "is marked non-differentiable, and was left out of the gradient",
    "detached": "is detached from the inputs, and so passes no gradient back. If that is meant, "
    "leave it out of what f returns",
}


@dataclass(frozen=True)
class Fetched:
    """An array that a backend produced, copied to the host."""

    path: str
    info: ArrayInfo
    value: HostArray

    def as_leaf(self, values: HostArray) -> Leaf:
        """Other values in this array's space."""
        value, on_host = round_to(values, self.info.dtype), self.info.device == "cpu"
        return Leaf(self.path, value, self.info.dtype, "host" if on_host else "device")


# Given the inexact outputs, a cotangent for each; None leaves that output unused.
CotangentMaker: TypeAlias = Callable[[Sequence[Fetched]], Sequence[Leaf | None]]


@dataclass(frozen=True)
class Observation:
    inputs: Mapping[str, ArrayInfo]
    outputs: Sequence[Fetched]
    cotangents: Mapping[str, Leaf]  # by the output's path, for the outputs that were used
    gradients: Mapping[str, Fetched]  # by the leaf's path, for each leaf that is differentiated
    overwritten: Sequence[Write]
    rule_writes: Sequence[RuleWrite]  # looked for only in a run that is not watched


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
    """Turn whatever the user's code raises inside, `sys.exit` too, into `RunFailed`."""
    try:
        yield
    except (Unsupported, HarnessError, RunFailed):
        raise
    except (Exception, SystemExit) as error:
        raise RunFailed(phase, error) from error


@contextmanager
def evaluating(backend: Backend, leaves: Sequence[Leaf], seed: int) -> Iterator[Arrays]:
    """Fresh arrays for the leaves, in surroundings that are the same for every evaluation."""
    wide = any(leaf.dtype in WIDE for leaf in leaves)
    with (
        using(backend),
        seeded(seed),
        backend.evaluating(seed, wide=wide),
        np.errstate(all="ignore"),
    ):
        with quiet():
            arrays = [backend.put(leaf) for leaf in leaves]
        yield arrays


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def fetch(backend: Backend, path: str, array: Array) -> Fetched:
    with quiet():
        value = backend.fetch(array)  # first, since it says best why an array is unfit
        return Fetched(path, backend.describe(array), value)


def with_fixed_leaves(
    f: FlatFunction, leaves: Sequence[Leaf], arrays: Arrays
) -> tuple[FlatFunction, Arrays]:
    """`f` as a function of the differentiated leaves alone, and those leaves' arrays."""
    varying = tuple(leaf.grad for leaf in leaves)
    return Partial(f, arrays, varying), list(compress(arrays, varying))


def evaluate(
    function: Function, leaves: Sequence[Leaf], seed: int, *, inference: bool = False
) -> list[Fetched]:
    """The forward pass alone, unwatched, and undifferentiated unless f cannot run so.

    For `inference` it is not staged, since one program may serve both for f and for its gradient.
    """
    backend, f = function.backend, function if inference else function.staged

    def plainly(arrays: Arrays) -> Arrays:
        varying = with_fixed_leaves(f, leaves, arrays)[1]
        with backend.undifferentiated(varying, inference=inference):
            return f(arrays)

    def outputs(forward: FlatFunction) -> list[Fetched]:
        with quiet(), evaluating(backend, leaves, seed) as arrays, blaming("forward"):
            return _fetch_outputs(function, forward(arrays))

    try:
        return outputs(plainly)
    except RunFailed as failure:
        if not backend.needs_differentiation(failure.error):
            raise
    return outputs(lambda arrays: backend.vjp(*with_fixed_leaves(f, leaves, arrays))[0])


def observe(
    function: Function,
    leaves: Sequence[Leaf],
    cotangents: CotangentMaker,
    seed: int,
    *,
    recorder: Recorder | None = None,
    run_as: FlatFunction | None = None,
    writes: bool = True,
    again: bool = False,
) -> Observation:
    """One forward and one backward pass, watched by `recorder` if there is one.

    `run_as` is the form of the function to run, by default its staged one. Without `writes`, no
    array is compared afterwards with what it was. With `again` the one graph is pulled back twice,
    from fresh copies of the same cotangents, and the gradients are those of the second time.
    """
    backend = function.backend
    vjp = backend.repeatable_vjp if again else backend.vjp
    writes = writes and backend.mutable
    rule_writes: list[RuleWrite] = []

    def during(phase: Phase) -> AbstractContextManager[None]:
        if recorder:
            return one_pass(backend, recorder, phase)
        return noting_rule_writes(rule_writes) if writes and phase == "backward" else nullcontext()

    with ExitStack() as stack:
        stack.enter_context(watching(backend, recorder) if recorder else quiet())
        arrays = stack.enter_context(evaluating(backend, leaves, seed))
        pairs = list(zip(leaves, arrays, strict=True))
        inputs = {leaf.path: backend.describe(array) for leaf, array in pairs}
        lent = [Loan("input", x.path, x.value, array) for x, array in pairs if not x.state]
        f, primals = with_fixed_leaves(run_as or function.staged, leaves, arrays)

        with blaming("forward"):
            with during("forward"):
                results, pullback = vjp(f, primals)
                backend.synchronize(results)
            outputs = _fetch_outputs(function, results)
        overwritten = writes_to(backend.fetch, lent, "forward") if writes and recorder else {}
        lent += [Loan("output", y.path, y.value, a) for y, a in zip(outputs, results, strict=True)]

        seeds = _seeds(backend, outputs, results, cotangents)
        for _ in range(1 + again):
            with quiet():
                placed = {path: backend.put(leaf) for path, leaf in seeds.items()}
            with blaming("backward"), during("backward"):
                returned = pullback([placed.get(output.path) for output in outputs])
                backend.synchronize(returned)
        lent += [Loan("cotangent", path, seeds[path].value, a) for path, a in placed.items()]

        with blaming("backward"):
            differentiated = [leaf for leaf in leaves if leaf.grad]
            gradients = {
                leaf.path: fetch(backend, leaf.path, array)
                if array is not None
                else Fetched(leaf.path, inputs[leaf.path], np.zeros_like(leaf.value))
                for leaf, array in zip(differentiated, returned, strict=True)
            }
        if writes:
            overwritten = writes_to(backend.fetch, lent, "backward") | overwritten
    return Observation(inputs, outputs, seeds, gradients, list(overwritten.values()), rule_writes)


def _fetch_outputs(function: Function, arrays: Arrays) -> list[Fetched]:
    pairs = zip(function.output_paths, arrays, strict=True)
    return [fetch(function.backend, path, array) for path, array in pairs]


def _seeds(
    backend: Backend, outputs: Sequence[Fetched], arrays: Arrays, cotangents: CotangentMaker
) -> dict[str, Leaf]:
    """An output whose gradient is waived gets none, unless that leaves nothing to check."""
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
