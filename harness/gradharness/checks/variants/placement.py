"""Variants on another device: the host, and a GPU that is not the current one."""

from collections.abc import Iterator
from dataclasses import replace

from gradharness.backends.devices import DeviceControl
from gradharness.backends.protocol import Backend
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.variants.driver import Pair, Variant, compare_runs
from gradharness.core.errors import Unsupported
from gradharness.core.names import CheckName
from gradharness.core.results import Report
from gradharness.run.observe import Observation


def on_host(trial: NumericTrial) -> Iterator[Variant]:
    """Run f on the host. Catches a branch for one kind of device that the other contradicts."""
    backend = trial.backend
    if not isinstance(backend, DeviceControl) or backend.device == "cpu" or trial.policy.quick:
        return

    def run() -> list[Pair]:
        with backend.safe_on_host():
            return [Pair.of(trial, _run_on(backend.on_host(), trial))]

    yield Variant("on the host,", "on the device it is", run, must_not_raise=(), elsewhere=True)


def on_second_device(trial: NumericTrial) -> Iterator[Variant]:
    """Put the inputs on another GPU than the current one. Catches a hard-coded device."""
    backend = trial.backend
    if not isinstance(backend, DeviceControl):
        raise Unsupported(f"{backend.name} is not run on a second device")
    second, runs = backend.on_second_device(), list[Observation]()

    def run() -> list[Pair]:
        runs.append(_run_on(second, trial))
        return [Pair.of(trial, runs[0])]

    def compare(check: CheckName, _: NumericTrial, how: Variant, pair: Pair) -> Iterator[Report]:
        places = {"cpu", *(info.device for info in runs[0].inputs.values())}
        if stray := next((y for y in runs[0].outputs if y.info.device not in places), None):
            message = f"{how.label} {stray.path} is still on the current device"
            yield trial.finding(check, "forward", message)
        else:
            yield from compare_runs(check, trial, how, pair)

    label = f"with the inputs on {second.accelerator},"
    yield Variant(label, "on the current device it is", run, compare=compare, elsewhere=True)


def _run_on(backend: Backend, trial: NumericTrial) -> Observation:
    function = replace(trial.problem.subject, backend=backend)
    return trial.run(trial.observation.cotangents, function=function)
