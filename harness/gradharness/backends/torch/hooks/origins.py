"""Finding the pass that is running, and the forward line behind a built-in derivative.

In anomaly mode torch calls `format_stack` for every node that it makes. That is cheap if the answer
is one line instead of a formatted stack, and the NaN checks stay off.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from traceback import walk_stack
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from gradharness.backends.torch import _private
from gradharness.backends.torch.error_patterns import EMPTY_TRACE_WARNING
from gradharness.backends.torch.settings import anomaly_mode
from gradharness.core.names import Phase
from gradharness.core.source_lines import Site, user_site
from gradharness.hooking.patching import patched


class Origin(list[str]):
    """Where a node was made. It is a list because torch expects the lines of a stack trace."""

    site: Site | None = None
    autocast = False
    formula: str | None = None  # the built-in derivative that made it, if one did


def origin_of(node: Any) -> Origin:
    origin = node.metadata.get("traceback_")
    return origin if isinstance(origin, Origin) else Origin()


def current_phase() -> Phase | None:
    return "backward" if _private.current_graph_task() >= 0 else None


def responsible() -> tuple[Site | None, Any]:
    """Return the user's running line and None, or a built-in derivative's forward line and node."""
    site, node = user_site(), _private.current_node()
    if node is None or (site is not None and _called_by_engine(site)):
        return site, None
    return origin_of(node).site or site, node


def _called_by_engine(site: Site) -> bool:
    for frame, line in walk_stack(sys._getframe(1)):
        if frame.f_code is _private.run_backward.__code__:
            return False
        if (frame.f_code.co_filename, line) == site:
            break
    return True


def patches() -> Iterator[AbstractContextManager[None]]:
    yield patched(fx_traceback, "format_stack", _returning_origin)
    yield patched(*_private.RUN_BACKWARD, on_this_thread())
    yield _tracing_nodes()


def _returning_origin(format_stack: Callable[[], list[str]]) -> Callable[[], Origin]:
    @_private.untraced
    def run() -> Origin:
        # The NaN checks are on only if the user asked for anomaly mode, and wants its traces.
        wanted = torch.is_anomaly_check_nan_enabled()
        origin = Origin(format_stack() if wanted or fx_traceback.should_preserve_node_meta else ())
        origin.site, formula = responsible()
        origin.formula = formula and formula.name()
        origin.autocast = _private.is_any_autocast_enabled()
        return origin

    return run


@contextmanager
def on_this_thread() -> Iterator[None]:
    """Keep backward passes off the engine's CUDA thread, which cannot see the caller's context."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def _tracing_nodes() -> Iterator[None]:
    # When a backward pass raises, anomaly mode also warns with the trace, which is ours and empty.
    warnings.filterwarnings("ignore", EMPTY_TRACE_WARNING)
    ours = warnings.filters[0]
    anomaly_mode.keep_tracing(True)
    try:
        yield
    finally:
        anomaly_mode.keep_tracing(False)
        with suppress(ValueError):
            warnings.filters.remove(ours)  # type: ignore[attr-defined]
