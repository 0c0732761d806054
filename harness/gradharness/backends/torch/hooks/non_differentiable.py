"""Telling an output that a Function marks as non-differentiable from one that is only detached."""

import sys
from typing import Any

from torch.autograd.function import FunctionCtx
from torch.utils.weak import WeakIdKeyDictionary

from gradharness.backends.protocol import Connection
from gradharness.backends.torch._private import untraced
from gradharness.core.source_lines import is_users
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import SharedPatch, patched

_marked = WeakIdKeyDictionary()


def connection(output: Array) -> Connection:
    if output.requires_grad:
        return "connected"
    return "waived" if output in _marked else "detached"


def _recording(mark: Function) -> Function:
    @untraced
    def run(ctx: Any, *outputs: Array) -> None:
        # The compiler marks whatever is detached, which says nothing of what the user meant.
        if is_users(sys._getframe(1).f_globals.get("__name__")):
            _marked.update((output, True) for output in outputs)
        mark(ctx, *outputs)

    return run


recording = SharedPatch(lambda: [patched(FunctionCtx, "mark_non_differentiable", _recording)])
