"""Running Pallas kernels with no accelerator, through Pallas's own interpreters.

The plain interpreter runs every kernel. The one for TPUs is slower and takes no masks, but it holds
each access to its array, so `memory` uses that.
"""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import jax

from gradharness.backends.jax import _private
from gradharness.core.findings import finding
from gradharness.core.once import once
from gradharness.core.source_lines import Site, user_site
from gradharness.hooking.after_import import after_import
from gradharness.hooking.launches import report_kernel, requested
from gradharness.hooking.patching import required

MODE = jax.make_user_context(None)  # None, "plain" or "checked"; part of the key of JAX's caches
_running: list[tuple[str, Site | None]] = []  # the kernel that started last


def interpreted() -> AbstractContextManager[object]:
    _install()
    context: AbstractContextManager[object] = nullcontext() if MODE.value else MODE("plain")
    return context


@contextmanager
def checking_memory() -> Iterator[None]:
    """Report an access out of bounds to the request for launches. Its error is raised too."""
    if _private.PALLAS_CALL not in sys.modules:
        yield
        return
    _install()
    logger = logging.getLogger(_private.CALLBACK_LOGGER)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with MODE("checked"):
            yield
    except Exception as error:
        _tpu().reset_tpu_interpret_mode_state()
        if (said := _private.OUT_OF_BOUNDS.search(str(error))) and (request := requested()):
            name, site = _running[0]
            request.faults[site] = finding("memory", "forward", f"in {name}: {said[0]}", site)
        raise
    finally:
        logger.disabled = was_disabled


@once
def _install() -> None:
    def hook() -> None:
        primitive = required(sys.modules[_private.PALLAS_CALL], "pallas_call_p")
        primitive.bind = _interpreting(primitive.bind)

    after_import(_private.PALLAS_CALL, hook)


def _interpreting(bind: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **params: Any) -> Any:
        name, site = _described(params["jaxpr"])
        report_kernel(name)
        if MODE.value == "checked":
            mark = import_module("jax.experimental").io_callback
            mark(lambda: _running.__setitem__(slice(None), [(name, site)]), None, ordered=True)
            params["interpret"] = _tpu().InterpretParams()
        elif MODE.value:
            params["interpret"] = params["interpret"] or True
        return bind(*args, **params)

    return run


def _described(kernel: Any) -> tuple[str, Site | None]:
    info = kernel.debug_info
    place = re.search(r" at (.+):(\d+)", info.func_src_info)
    return info.func_name, Site(place[1], int(place[2])) if place else user_site()


def _tpu() -> Any:
    return import_module("jax.experimental.pallas.tpu")
