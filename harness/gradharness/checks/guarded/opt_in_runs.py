"""The runs that the opt-in checks make, repeated with the guards on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from gradharness.backends.devices import DeviceControl
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.run.derivatives import gradients_of, tangents_of
from gradharness.run.observe import RunFailed, with_fixed_leaves
from gradharness.run.problem import Function
from gradharness.run.transformed import Watched
from gradharness.run.trial import Trial, renamed


def opt_in_runs(trial: Trial) -> Mapping[str, Watched]:
    """Return each run by its label. If one raises, the check that it belongs to says so."""

    def run_all() -> dict[str, Watched]:
        runs = {}
        for label, work, leaves in () if trial.policy.quick else _transformations(trial):
            with suppress(RunFailed, Unsupported):
                runs[label] = trial.watch(work, leaves)
        return runs

    return trial.cached("opt-in runs", run_all)


def _transformations(trial: Trial) -> Iterator[tuple[str, FlatFunction, Sequence[Leaf]]]:
    backend, asked = trial.backend, trial.policy.checks - trial.policy.skip.keys()
    f, leaves, cotangents = (
        trial.problem.subject,
        trial.problem.leaves,
        trial.observation.cotangents,
    )
    both = [*leaves, *renamed(cotangents.values(), "cotangent")]

    def gradients(function: Function, arrays: Arrays) -> Arrays:
        return gradients_of(function, leaves, cotangents, arrays)[1]

    def second_derivatives(arrays: Arrays) -> Arrays:
        first = Function(backend, partial(gradients, f), f.site)
        outputs, pullback = backend.vjp(*with_fixed_leaves(first, both, arrays))
        return [g for g in pullback([backend.xp.ones_like(y) for y in outputs]) if g is not None]

    if "forward_mode" in asked:
        varying = [x.holding(np.full(x.value.shape, 1.5)) for x in leaves if x.grad]
        yield (
            "in forward mode,",
            partial(tangents_of, f, leaves),
            [*leaves, *renamed(varying, "tangent")],
        )
    if "second_order" in asked:
        yield "at second order,", second_derivatives, both
    if "batched" in asked:
        pairs = [replace(x, value=np.stack([x.value] * 2), layout="contiguous") for x in both]
        yield "under vmap,", backend.vmap(partial(gradients, f)), pairs
    if "autocast" in asked and isinstance(backend, DeviceControl):
        narrow = backend.autocast(f, "float16")

        def under_autocast(arrays: Arrays) -> Arrays:
            return backend.inspector.both_passes(*with_fixed_leaves(narrow, leaves, arrays))

        yield "under autocast,", under_autocast, leaves
