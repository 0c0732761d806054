"""Code that asks for CUDA by name takes another path on `lazy`, and so is not verified."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from gradharness.backends.torch.sim import limits
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import SharedPatch, patched


def patches() -> Iterator[AbstractContextManager[None]]:
    yield from ()


def _refusing_autocast(enter: Function) -> Function:
    """CUDA's autocast leaves `lazy` tensors alone, so a check under it would prove nothing."""

    @functools.wraps(enter)
    def run(self: Any) -> Any:
        if self.device == "cuda" and limits.is_requested(self):
            limits.refuse("has no autocast")
        return enter(self)

    return run


no_autocast = SharedPatch(lambda: [patched(torch.autocast, "__enter__", _refusing_autocast)])
