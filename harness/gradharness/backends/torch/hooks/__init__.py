"""The guards' hooks into torch, and with them most of our use of its private interfaces.

They are patches and kernels, which every thread sees. A function mode or a dispatch mode would
cover one thread only, and torch computes some values and derivatives differently under either.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from gradharness.backends.torch.hooks import elements, kernels, methods, origins, rules
from gradharness.backends.torch.sim import autocasting
from gradharness.hooking.cupti import driver
from gradharness.hooking.patching import SharedPatch, patched

_FUNCTIONS = SharedPatch(lambda: [rules.inspected()])
_RULES = SharedPatch(lambda: [origins.tracked(), _FUNCTIONS])
# The simulated device is watched beside a GPU too: the user may have put tensors on either.
_GUARDS = SharedPatch(
    lambda: [methods.watched(), elements.watched(), kernels.simulated(), autocasting.answering]
)


def on_cotangents() -> AbstractContextManager[None]:
    return _FUNCTIONS


def on_rules() -> AbstractContextManager[None]:
    return _RULES


@contextmanager
def on_device(device: Any) -> Iterator[None]:
    with _RULES, _GUARDS, ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(kernels.overriding("CUDA"))
            stack.enter_context(patched(torch.autograd.profiler, "_prepare_profiler", _after_audit))
        yield


def _after_audit(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """CUPTI serves one subscriber, and a profiler that finds it taken never works again."""

    def run(*args: Any, **kwargs: Any) -> Any:
        driver.give_way()
        return prepare(*args, **kwargs)

    return run
