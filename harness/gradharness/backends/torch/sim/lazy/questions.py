"""Code that asks for CUDA by name takes another path on `lazy`, and so is not verified."""

import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.sim import limits
from gradharness.backends.torch.sim.memory import LAZY
from gradharness.core.errors import Unsupported
from gradharness.core.results import Remark
from gradharness.core.source_lines import is_users
from gradharness.hooking.builtin_types import patched_builtin
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import SharedPatch, patched
from gradharness.hooking.recorder import listeners, report_rule


def patches() -> Iterator[AbstractContextManager[None]]:
    yield patched(torch.Tensor, "is_cuda", _is_cuda)
    yield patched_builtin(torch.device, "type", _device_type)
    if not torch.cuda.is_available():
        yield patched(torch.cuda, "is_available", _is_available)


def _asked(question: str, frame: FrameType) -> None:
    if is_users(frame.f_globals.get("__name__")):
        line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        message = (
            f"{line} asks {question}, and a GPU would answer otherwise: the simulated device is "
            "`lazy` here, and `gradharness doctor` says why"
        )
        report_rule(Remark("device", "inconclusive", message))


def _is_cuda(original: Any) -> property:
    @_private.untraced
    def get(tensor: Any) -> Any:
        if tensor.device == LAZY:
            _asked("`is_cuda`", sys._getframe(1))
        return original.__get__(tensor)

    return property(get)


def _is_available(original: Function) -> Function:
    @functools.wraps(original)
    @_private.untraced
    def run() -> Any:
        _asked("whether CUDA is available", sys._getframe(1))
        return original()

    return run


class _TypeName(str):
    """The name "lazy". Passing it on, or comparing it with "cpu", does as "cuda" would."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str) and str.__eq__(other, "cuda"):
            _asked("whether the device's type is cuda", sys._getframe(1))
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        if isinstance(other, str) and str.__eq__(other, "cuda"):
            _asked("whether the device's type is cuda", sys._getframe(1))
        return super().__ne__(other)

    def __hash__(self) -> int:
        _asked("for the device's type in a set or a dict", sys._getframe(1))
        return super().__hash__()

    def startswith(self, *args: Any) -> bool:
        _asked("how the device's type begins", sys._getframe(1))
        return super().startswith(*args)


def _device_type(original: Any) -> property:
    @_private.untraced
    def get(device: Any) -> Any:
        name = original.__get__(device)
        watched = name == "lazy" and is_users(sys._getframe(1).f_globals.get("__name__"))
        return _TypeName(name) if watched else name

    return property(get)


def _refusing_autocast(enter: Function) -> Function:
    """CUDA's autocast leaves `lazy` tensors alone, so a check under it would prove nothing."""

    @functools.wraps(enter)
    def run(self: Any) -> Any:
        if self.device == "cuda" and limits.is_requested(self):
            limits.refuse("has no autocast")
        return enter(self)

    return run


_no_autocast = SharedPatch(lambda: [patched(torch.autocast, "__enter__", _refusing_autocast)])


@contextmanager
def within_lazy() -> Iterator[None]:
    """Raise `Unsupported` for autocast, and for an error that follows a wrong answer."""
    try:
        with _no_autocast:
            yield
    except Exception as error:
        reports = (report for recorder in listeners() for report in recorder.rule_reports)
        for report in () if isinstance(error, Unsupported) else reports:
            if isinstance(report, Remark) and report.status == "inconclusive":
                raise Unsupported(report.message) from error
        raise
