"""What the simulated device cannot do. Each limit raises `Unsupported`, which is not a failure."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.error_patterns import NEEDS_CUDA_TYPE, SIM_LIMITS
from gradharness.backends.torch.sim.memory import simulated_types
from gradharness.core.errors import Unsupported
from gradharness.core.results import Remark
from gradharness.hooking.cpython import Function
from gradharness.hooking.recorder import report_rule

_NO_EFFECT = Remark(
    "device",
    "note",
    'a torch.autocast("cuda") that was made before the simulated device does nothing: call '
    "gradharness.simulate_cuda() before the import that makes it",
)


def refuse(what: str, detail: str = "") -> NoReturn:
    raise Unsupported(
        f"the simulated device {what}{detail and f' ({detail})'}: run this on the device 'cuda', "
        "or on 'cpu' without the device checks"
    ) from None


def refuse_layout(*_: object, **__: object) -> NoReturn:
    refuse("has dense tensors only", "none that are sparse, nested or quantized")


def refuse_if_limit(error: Exception) -> None:
    if isinstance(error, Unsupported):
        return
    if "cuda" not in simulated_types and (found := NEEDS_CUDA_TYPE.search(str(error))):
        refuse("cannot run code that asks for CUDA itself", found[0])
    for pattern, what in SIM_LIMITS.items():
        if re.search(pattern, str(error)):
            refuse(what, re.split(r"\. |\n", str(error))[0])


def note_cpu_kernel(name: str, has_cuda_kernel: bool) -> None:
    """Note that a GPU would run another kernel for a custom operator, or would have none.

    It is only a note, because a library built without CUDA lacks kernels that it has on a GPU.
    """
    caveat = "has no CUDA kernel here, and ran its CPU kernel: a GPU would refuse it"
    if has_cuda_kernel:
        caveat = "has a CUDA kernel of its own, which the simulated device does not run"
    report_rule(Remark("device", "note", f"{name} {caveat}"))


def note_other_kernel(op: Any) -> None:
    """Note it if `lazy` runs another kernel than a GPU. On `cuda` the kernel itself says so."""
    has = functools.partial(_private.has_kernel_for, op.name())
    for_any_device = has("CompositeExplicitAutograd") or has("CompositeImplicitAutograd")
    if "cuda" not in simulated_types and (has("CUDA") or not for_any_device):
        note_cpu_kernel(op.name(), has("CUDA"))


def remembering_request(initialise: Function) -> Function:
    """Keep what `torch.autocast` was asked for: with no GPU, torch overwrites its own flag."""

    @functools.wraps(initialise)
    def run(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any
    ) -> None:
        initialise(self, device_type, dtype, enabled, *args, **kw)
        self.requested_by_user = enabled

    return run


def is_requested(autocast: Any) -> bool:
    """Return whether the user asked for a `torch.autocast("cuda")` to be enabled."""
    if not hasattr(autocast, "requested_by_user") and not _private.autocast_is_enabled(autocast):
        report_rule(_NO_EFFECT)
    return bool(getattr(autocast, "requested_by_user", _private.autocast_is_enabled(autocast)))


def enabling_as_requested(enter: Function) -> Function:
    """Let an autocast work that was made while torch still said that there is no GPU."""

    @functools.wraps(enter)
    def run(self: Any) -> Any:
        entered = enter(self)
        if self.device == "cuda" and is_requested(self):
            torch.set_autocast_enabled("cuda", True)
        return entered

    return run


@contextmanager
def within_limits() -> Iterator[None]:
    """Raise `Unsupported` if the code inside needs something that the device lacks."""
    try:
        yield
    except Exception as error:
        refuse_if_limit(error)
        raise
