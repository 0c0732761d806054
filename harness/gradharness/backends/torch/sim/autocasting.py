"""Autocast on the simulated device: it is always off, and code that turns it on is not run."""

import functools
from typing import Any

import torch

from gradharness.backends.torch.sim import limits
from gradharness.backends.torch.sim.memory import DEVICE
from gradharness.backends.torch.untraced import untraced
from gradharness.core.results import Remark
from gradharness.hooking.cpython import Function, Interception
from gradharness.hooking.patching import SharedPatch, patched
from gradharness.hooking.recorder import report_rule

_MAY_BE_MEANT = Remark(
    "device", "note", 'torch.autocast("cuda") does nothing on the simulated device'
)


def provide() -> None:
    torch.autocast.__init__ = _knowing_the_device(torch.autocast.__init__)


def _knowing_the_device(initialise: Function) -> Function:
    @functools.wraps(initialise)
    def __init__(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if device_type == DEVICE.type:
            if enabled:
                limits.refuse("has no autocast")
            device_type = "cpu"
        initialise(self, device_type, dtype, enabled, *args, **kwargs)
        self._asked_for = enabled  # Without a GPU, torch forgets.

    return __init__


def _refusing_cuda(enter: Function) -> Function:
    """It would leave simulated tensors alone, and so pass code that it has not touched."""

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        if self.device == "cuda":
            if getattr(self, "_asked_for", self._enabled):
                limits.refuse("has no autocast")
            if not hasattr(self, "_asked_for"):  # made before the device was
                report_rule(_MAY_BE_MEANT)
        return enter(self)

    return __enter__


@functools.cache
def _questions() -> list[Interception]:
    return [
        Interception(f, _as_cuda) for f in (torch.is_autocast_enabled, torch.get_autocast_dtype)
    ]


def _as_cuda(ask: Function) -> Function:
    """A question about the device's autocast gets CUDA's answer, where torch would raise."""

    @untraced
    def answer(*args: Any, **kwargs: Any) -> Any:
        return ask("cuda") if DEVICE.type in (*args, *kwargs.values()) else ask(*args, **kwargs)

    return answer


refused_for_cuda = SharedPatch(lambda: [patched(torch.autocast, "__enter__", _refusing_cuda)])
answering = SharedPatch(_questions)
