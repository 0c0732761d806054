"""Who is responsible for an operation: which line, which pass, and which call into JAX."""

import functools
import sys
from collections.abc import Iterator
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from gradharness.core.source_lines import Site, site_among

_BETWEEN = ("gradharness.backends.jax.", "contextlib", "functools")


def jax_frames() -> Iterator[FrameType]:
    """The frames of the call into JAX that is under way, innermost first."""
    for frame, _ in walk_stack(sys._getframe(1)):
        module = module_of(frame)
        if module.partition(".")[0] in ("jax", "jaxlib", "numpy"):
            yield frame
        elif not module.startswith(_BETWEEN):
            return


def in_a_kernel() -> bool:
    """Whether a Pallas kernel is being traced, whose compiler knows nothing of marks."""
    return "jax._src.pallas" in sys.modules and any(
        module_of(frame).startswith("jax._src.pallas") for frame, _ in walk_stack(sys._getframe())
    )


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def site_of(traceback: Any) -> Site | None:
    """The user's line in a traceback that JAX keeps with an operation.

    Traces are cached, so the frames beyond the start of one belong to whoever called it first.
    """
    if traceback is None:
        return None
    frames = zip(*traceback.raw_frames(), strict=True)
    return site_among(
        (_module_in(code.co_filename), code.co_filename, traceback.code_addr2line(code, offset))
        for code, offset in takewhile(lambda f: not starts_a_trace(f[0]), frames)
    )


def starts_a_trace(code: CodeType) -> bool:
    return "trace_to_jaxpr" in code.co_name


def is_backward(name_stack: Any) -> bool:
    return any(
        type(entry).__name__ == "Transform" and entry.name == "transpose"
        for entry in name_stack.stack
    )


@functools.cache
def _module_in(file: str) -> str:
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").removesuffix(">")
    for name, module in sys.modules.copy().items():
        if getattr(module, "__dict__", {}).get("__file__") == file:
            return name
    return ""
