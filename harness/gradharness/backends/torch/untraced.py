"""Keeping the compiler out of our hooks and kernels, without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def untraced(function: Function) -> Function:
    """When compiled code calls `function`, it and all that it calls run as they are written."""
    _frames.set_code_exec_strategy(function.__code__, _SKIP)
    return function
