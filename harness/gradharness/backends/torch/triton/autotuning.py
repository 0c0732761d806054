"""Autotuning with no timing: a kernel takes the configuration that the check asks for."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradharness.backends.torch.triton import _private
from gradharness.backends.torch.triton.arguments import name_of
from gradharness.hooking.launches import Launches, report_kernel, requested

# The autotuner passes over a configuration that raises one of these.
_UNUSABLE = (_private.OutOfResources, _private.PTXASError, _private.StaticAssertionFailure)


def run(
    original: Callable[..., Any], tuner: Any, args: Any, kwargs: Any, *, interpreted: bool
) -> Any:
    """Launch as `original` does when it has one configuration. The tuner's cache is left alone."""
    name, request = name_of(tuner), requested() or Launches()
    single = copy.copy(tuner)
    single.nargs = dict(zip(tuner.arg_names, args, strict=False))
    pruned = single.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
    choices = list(pruned)
    if interpreted:  # The numbers of warps and stages mean nothing to the interpreter.
        choices = list({(repr(c.kwargs), c.pre_hook): c for c in pruned}.values())
    if len(pruned) > 1:
        report_kernel(name, [_described(choice, interpreted=interpreted) for choice in choices])

    applies = request.only in (None, name)
    if request.tuning and applies and len(pruned) > 1:
        _as_if_timing(tuner, pruned[0], args, kwargs)
    first = request.configuration if applies and request.configuration < len(choices) else 0
    *others, last = choices[first:] + choices[:first]

    def launch(configuration: Any) -> Any:
        single.configs, tuner.best_config = [configuration], configuration
        return original(single, *args, **kwargs)

    for configuration in others:
        with suppress(*_UNUSABLE):
            return launch(configuration)
    return launch(last)


def _described(configuration: Any, *, interpreted: bool) -> str:
    options = {"num_warps": configuration.num_warps, "num_stages": configuration.num_stages}
    settings = configuration.kwargs | ({} if interpreted else options)
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _as_if_timing(tuner: Any, configuration: Any, args: Any, kwargs: Any) -> None:
    """Do what the autotuner does to the arguments before a kernel's first launch."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        _private.time_configuration(tuner, configuration, args, kwargs)
        tuner.pre_hook(tuner.nargs | kwargs | configuration.all_kwargs(), reset_only=True)
    finally:
        tuner.nargs = None
