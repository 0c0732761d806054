"""Which pass is running, and which forward line a built-in backward formula stands for.

In anomaly mode torch asks `format_stack` for the origin of every node that it makes. Answering with
one line instead of a formatted stack, and leaving the NaN checks off, makes that cheap.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from gradharness.backends.torch.untraced import untraced
from gradharness.core.names import Phase
from gradharness.core.source_lines import Site, user_site
from gradharness.hooking.patching import patched

_ENGINE = torch.autograd.graph._engine_run_backward.__code__


class Origin(list[str]):
    """Where a node was made. torch takes it for the lines of a stack trace."""

    __slots__ = ("autocast", "formula", "site")

    site: Site | None
    autocast: bool
    formula: str | None  # the built-in derivative that made it, if one did


_UNKNOWN = Origin()
_UNKNOWN.site, _UNKNOWN.autocast, _UNKNOWN.formula = None, False, None


def origin_of(node: Any) -> Origin:
    origin = node.metadata.get("traceback_")
    return origin if isinstance(origin, Origin) else _UNKNOWN


def current_phase() -> Phase | None:
    return "backward" if torch._C._current_graph_task_id() >= 0 else None


def responsible() -> tuple[Site | None, Any]:
    """The user's line that is running, or else the line and the node whose derivative is."""
    site, node = user_site(), torch._C._current_autograd_node()
    if node is None or (site is not None and _inside_engine(site)):
        return site, None
    return origin_of(node).site or site, node


def _inside_engine(site: Site) -> bool:
    for frame, line in walk_stack(sys._getframe(1)):
        if frame.f_code is _ENGINE:
            return False
        if (frame.f_code.co_filename, line) == site:
            break
    return True


@contextmanager
def tracked() -> Iterator[None]:
    with (
        patched(fx_traceback, "format_stack", _noting_origin),
        patched(torch.autograd, "_engine_run_backward", _on_this_thread),
        _anomaly_mode(),
    ):
        yield


def _noting_origin(format_stack: Callable[[], list[str]]) -> Callable[[], Origin]:
    @untraced
    def note() -> Origin:
        # The NaN checks are on only if the user asked for anomaly mode, and wants its traces.
        wanted = torch.is_anomaly_check_nan_enabled()
        origin = Origin(format_stack() if wanted or fx_traceback.should_preserve_node_meta else ())
        origin.site, formula = responsible()
        origin.formula = formula and formula.name()
        origin.autocast = torch._C._is_any_autocast_enabled()
        return origin

    return note


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """On CUDA the engine has a thread of its own, which knows nothing of the caller's guards."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run


@contextmanager
def _anomaly_mode() -> Iterator[None]:
    if torch.is_anomaly_enabled():
        yield
        return
    check_nan = torch.is_anomaly_check_nan_enabled()
    # When a backward pass raises, anomaly mode also warns with the trace, which is ours and empty.
    warnings.filterwarnings("ignore", r"Error detected in \S+ (No forward|Traceback .*:\s*\(Trig)")
    ours = warnings.filters[0]
    torch.set_anomaly_enabled(True, False)
    try:
        yield
    finally:
        if not torch.is_anomaly_check_nan_enabled():  # Or else the user has made a choice since.
            torch.set_anomaly_enabled(False, check_nan)
        with suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]
