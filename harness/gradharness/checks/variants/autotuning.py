"""Variants for autotuned kernels: another GPU, or another day, may pick any configuration."""

from collections.abc import Iterator
from dataclasses import replace

from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.variants.driver import Pair, Variant
from gradharness.hooking.launches import Launches, launching
from gradharness.run.trial import Trial


def other_numbers(trial: Trial) -> range:
    """Return the numbers of the configurations that some kernel has, besides its first."""
    most = max(map(len, trial.recorder.kernels.values()), default=0)
    return range(1, 0 if trial.policy.quick else most)


def described(trial: Trial, number: int, only: str | None = None) -> str:
    kernels = trial.recorder.kernels
    names = [only] if only else [name for name in kernels if number < len(kernels[name])]
    return " and ".join(f"{name} autotuned to {kernels[name][number]}" for name in names)


def other_configurations(trial: NumericTrial) -> Iterator[Variant]:
    """Give every kernel its second configuration, then its third, and so on."""

    def variant(number: int, only: str | None) -> Variant:
        label, request = f"with {described(trial, number, only)},", Launches(number, only=only)
        return Variant(label, "in the first configuration it is", lambda: _run(trial, request))

    for number in other_numbers(trial):
        tuned = [name for name, choices in trial.recorder.kernels.items() if number < len(choices)]
        yield replace(variant(number, None), parts=[variant(number, name) for name in tuned])


def first_launch(trial: NumericTrial) -> Iterator[Variant]:
    """Time each kernel first. Catches one that adds to a tensor, but has no `reset_to_zero`."""

    def variant(only: str | None) -> Variant:
        label = f"on the launch in which {only or 'each kernel'} is autotuned, and so runs again,"
        request = Launches(tuning=True, only=only)
        return Variant(label, "on later ones it is", lambda: _run(trial, request))

    tuned = [name for name, choices in trial.recorder.kernels.items() if choices]
    if tuned and not trial.policy.quick:
        yield replace(variant(None), parts=list(map(variant, tuned)))


def _run(trial: NumericTrial, request: Launches) -> list[Pair]:
    with launching(request):
        return [Pair.of(trial, trial.run())]
