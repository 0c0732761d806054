"""The guards' hooks into torch.

They are patches and kernels, which every thread sees. A function mode or a dispatch mode would
cover one thread only, and torch computes some values and derivatives differently under either.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradharness.backends.torch import _private, sim
from gradharness.backends.torch.hooks import elements, kernels, origins, rules, waits
from gradharness.hooking.cupti import driver
from gradharness.hooking.patching import SharedPatch, patched

on_cotangents = SharedPatch(rules.patches)  # enough to see a rule write to its cotangent
on_rules = SharedPatch(lambda: [*origins.patches(), on_cotangents])
# The simulated device is watched beside a GPU too: the user may have put tensors on either.
_on_tensors = SharedPatch(lambda: [*elements.patches(), *kernels.patches()])
_on_waits = SharedPatch(waits.patches)


@contextmanager
def on_device(device: Any) -> Iterator[None]:
    with on_rules, _on_tensors, ExitStack() as stack:
        if sim.is_simulated(device):
            stack.enter_context(sim.simulating())
        stack.enter_context(_on_waits)
        if device.type == "cuda":
            stack.enter_context(kernels.overriding("CUDA"))
            stack.enter_context(patched(*_private.PREPARE_PROFILER, _ending_audit_first))
        yield


def _ending_audit_first(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """CUPTI serves one subscriber, and a profiler that finds it taken never works again."""

    def run(*args: Any, **kwargs: Any) -> Any:
        driver.give_way()
        return prepare(*args, **kwargs)

    return run
