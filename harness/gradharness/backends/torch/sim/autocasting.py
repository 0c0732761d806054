"""Autocast on the simulated device: it is always off, and code that turns it on is refused."""

import functools
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.sim import limits
from gradharness.backends.torch.sim.memory import DEVICE
from gradharness.core.results import Remark
from gradharness.hooking.cpython import Function, Interception
from gradharness.hooking.patching import SharedPatch, patched
from gradharness.hooking.recorder import report_rule

_NO_EFFECT = Remark("device", "note", 'torch.autocast("cuda") does nothing on the simulated device')


def register() -> None:
    """Let `torch.autocast(x.device.type, enabled=False)` work, for the rest of the process."""
    initialise = torch.autocast.__init__

    @functools.wraps(initialise)
    def run(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any
    ) -> None:
        if device_type == DEVICE.type:
            if enabled:
                limits.refuse("has no autocast")
            device_type = "cpu"
        initialise(self, device_type, dtype, enabled, *args, **kw)
        self.requested_by_user = enabled  # Without a GPU, torch overwrites its own flag.

    torch.autocast.__init__ = run


def _refusing_cuda(enter: Function) -> Function:
    """CUDA's autocast leaves simulated tensors alone, so a check under it would prove nothing."""

    @functools.wraps(enter)
    def run(self: Any) -> Any:
        if self.device == "cuda":
            if getattr(self, "requested_by_user", _private.autocast_is_enabled(self)):
                limits.refuse("has no autocast")
            if not hasattr(self, "requested_by_user"):  # It was made before `register` ran.
                report_rule(_NO_EFFECT)
        return enter(self)

    return run


def _answering_as_cuda(query: Function) -> Function:
    """torch raises for a query about the simulated device's autocast: give CUDA's answer."""

    @_private.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        return query("cuda") if DEVICE.type in (*args, *kwargs.values()) else query(*args, **kwargs)

    return run


_QUERIES = [
    Interception(query, _answering_as_cuda)
    for query in (torch.is_autocast_enabled, torch.get_autocast_dtype)
]
queries = SharedPatch(lambda: _QUERIES)
refused_for_cuda = SharedPatch(lambda: [patched(torch.autocast, "__enter__", _refusing_cuda)])
