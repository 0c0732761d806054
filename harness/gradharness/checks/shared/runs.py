"""Further runs of a trial's functions, each made at most once."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, TypeVarTuple, cast

import numpy as np

from gradharness.core.dtypes import HostArray, is_inexact, widest
from gradharness.core.leaves import Leaf
from gradharness.hooking.recorder import Recorder
from gradharness.oracle.rounding import Values, precision_of
from gradharness.run import cotangents
from gradharness.run.cotangents import Kind
from gradharness.run.observe import (
    CotangentMaker,
    Fetched,
    Observation,
    RunFailed,
    evaluate,
    observe,
)
from gradharness.run.problem import Function, Problem
from gradharness.run.trial import Trial

SharedPatch = TypeVar("SharedPatch")
Keys = TypeVarTuple("Keys")

_LEAVES_TRIED_ALONE = 4


def shared(work: Callable[[Trial, *Keys], SharedPatch]) -> Callable[[Trial, *Keys], SharedPatch]:
    """Do it once for each trial, whichever check asks first."""

    @functools.wraps(work)
    def once(trial: Trial, *keys: *Keys) -> SharedPatch:
        key = cast(Hashable, (work, *keys))
        if key not in trial.memo:
            try:
                trial.memo[key] = work(trial, *keys)
            except RunFailed as failure:
                trial.memo[key] = failure
        if isinstance(outcome := trial.memo[key], RunFailed):
            raise outcome
        return cast(SharedPatch, outcome)

    return once


def unwatched(problem: Problem, draw: int = 0) -> Trial:
    """A trial of a problem that a check has derived from the user's. `draw` picks the cotangent."""
    seed = problem.policy.seed
    observation = observe(problem.subject, problem.leaves, cotangents.signed(seed + draw), seed)
    return Trial(problem, Recorder(), observation)


def values(arrays: Sequence[Fetched | Leaf] | Mapping[str, Fetched | Leaf]) -> dict[str, HostArray]:
    return {a.path: a.value for a in (arrays.values() if isinstance(arrays, Mapping) else arrays)}


def own_outputs(trial: Trial) -> Values:
    return values(trial.observation.outputs)


def inexact_outputs(trial: Trial) -> list[Fetched]:
    return [output for output in trial.observation.outputs if is_inexact(output.info.dtype)]


def differentiated(trial: Trial) -> list[Leaf]:
    return [leaf for leaf in trial.problem.leaves if leaf.grad and leaf.value.size]


def tries_rules(trial: Trial) -> bool:
    """Whether the runs that only a hand-written rule can fail are worth making."""
    recorder = trial.recorder
    return bool(recorder.rule_sites or recorder.compiled_rules) and not trial.problem.policy.drawn


def tried_alone(trial: Trial) -> list[Leaf]:
    """The leaves to vary one at a time, since a rule may misread which of its arguments do."""
    moving = differentiated(trial)
    return moving[:_LEAVES_TRIED_ALONE] if tries_rules(trial) and len(moving) > 1 else []


def is_wide(leaves: Sequence[Leaf]) -> bool:
    return all(leaf.dtype == widest(leaf.dtype) for leaf in leaves)


def widened(leaves: Sequence[Leaf]) -> list[Leaf]:
    return [leaf if is_wide([leaf]) else leaf.widened() for leaf in leaves]


def scaled(seeds: Mapping[str, Leaf], factor: float) -> dict[str, Leaf]:
    """In 64 bits, so that the product is not rounded."""
    return {seed.path: seed.holding(seed.value * factor) for seed in widened(list(seeds.values()))}


@shared
def precision(trial: Trial) -> float:
    """That of the coarsest dtype that goes into f or comes out."""
    dtypes = [output.info.dtype for output in trial.observation.outputs]
    return precision_of(dtypes + [leaf.dtype for leaf in trial.problem.leaves])


@shared
def learnt_precisions(trial: Trial) -> list[float]:
    """Those that f has been found to work in, which can be coarser than its dtypes say."""
    return []


@shared
def further_kinds(trial: Trial) -> list[Kind]:
    policy = trial.problem.policy
    return list(cotangents.further_kinds(inexact_outputs(trial), policy.seed, thrifty=policy.drawn))


@shared
def pulled(trial: Trial, kind: Kind) -> Observation:
    problem = trial.problem
    return observe(problem.subject, problem.leaves, kind.make, problem.policy.seed)


def every_run(trial: Trial) -> Iterator[tuple[Kind | None, Observation]]:
    """The guarded run, then one for each further kind of cotangent."""
    yield None, trial.observation
    for kind in further_kinds(trial):
        try:
            run = pulled(trial, kind)
        except RunFailed:
            continue  # `gradient` reports it.
        yield kind, run


def outputs_of(trial: Trial, function: Function, leaves: Sequence[Leaf]) -> dict[str, HostArray]:
    """By the subject's names for them, if there are as many."""
    outputs = evaluate(function, leaves, trial.problem.policy.seed)
    names = _names(trial, function)
    return {names[output.path]: output.value for output in outputs}


def pull_back(
    trial: Trial,
    function: Function,
    leaves: Sequence[Leaf],
    seeds: Mapping[str, Leaf],
    *,
    writes: bool = False,
) -> Observation:
    """Another run with the cotangents of one of the subject's."""
    make = _as_given(trial, function, seeds)
    return observe(function, leaves, make, trial.problem.policy.seed, writes=writes)


def _as_given(trial: Trial, function: Function, seeds: Mapping[str, Leaf]) -> CotangentMaker:
    def make(outputs: Sequence[Fetched]) -> list[Leaf | None]:
        names = _names(trial, function)
        given = [seeds.get(names[output.path]) for output in outputs]
        return [
            seed and replace(output.as_leaf(seed.value), layout=seed.layout, view=seed.view)
            for output, seed in zip(outputs, given, strict=True)
        ]

    return make


def _names(trial: Trial, function: Function) -> dict[str, str]:
    """A reference may return a tuple where the subject returns a named one."""
    ours, theirs = [output.path for output in trial.observation.outputs], function.output_paths
    by_position = len(ours) == len(theirs) and set(ours) != set(theirs)
    return dict(zip(theirs, ours if by_position else theirs, strict=True))


def identical(one: Values, other: Values) -> bool:
    return one.keys() == other.keys() and all(
        np.array_equal(one[path], other[path])
        or np.array_equal(one[path], other[path], equal_nan=True)
        for path in one
    )


def same_shapes(one: Values, other: Values) -> bool:
    return one.keys() == other.keys() and all(one[p].shape == other[p].shape for p in one)


def gradients_fit(trial: Trial, run: Observation) -> bool:
    inputs = {leaf.path: leaf.value for leaf in trial.problem.leaves if leaf.grad}
    return same_shapes(values(run.gradients), inputs)
