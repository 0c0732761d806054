"""What the simulated device cannot do. Each limit raises `Unsupported`, which is not a failure."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.error_patterns import SIM_LIMITS
from gradharness.core.errors import Unsupported
from gradharness.core.results import Remark
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import SharedPatch, patched
from gradharness.hooking.recorder import report_rule

_NO_EFFECT = Remark("device", "note", 'torch.autocast("cuda") does nothing on the simulated device')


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
    for pattern, what in SIM_LIMITS.items():
        if re.search(pattern, str(error)):
            refuse(what, re.split(r"\. |\n", str(error))[0])


def note_other_kernel(op: Any) -> None:
    """Note that a GPU would run another kernel for a custom operator, or would have none.

    It is only a note, because a library built without CUDA lacks kernels that it has on a GPU.
    """
    has = functools.partial(_private.has_kernel_for, op.name())
    if has("CUDA"):
        caveat = "has a CUDA kernel of its own, which the simulated device does not run"
    elif not has("CompositeExplicitAutograd") and not has("CompositeImplicitAutograd"):
        caveat = "has no CUDA kernel here, and ran its CPU kernel: a GPU would refuse it"
    else:
        return
    report_rule(Remark("device", "note", f"{op.name()} {caveat}"))


def _refusing_autocast(enter: Function) -> Function:
    """CUDA's autocast leaves simulated tensors alone, so a check under it would prove nothing."""

    @functools.wraps(enter)
    def run(self: Any) -> Any:
        if self.device == "cuda":
            if getattr(self, "requested_by_user", _private.autocast_is_enabled(self)):
                refuse("has no autocast")
            if not hasattr(self, "requested_by_user"):  # It is older than the device.
                report_rule(_NO_EFFECT)
        return enter(self)

    return run


_NO_AUTOCAST = SharedPatch(lambda: [patched(torch.autocast, "__enter__", _refusing_autocast)])


@contextmanager
def within_limits() -> Iterator[None]:
    """Raise `Unsupported` if the code inside needs something that the device lacks."""
    try:
        with _NO_AUTOCAST:
            yield
    except Exception as error:
        refuse_if_limit(error)
        raise
