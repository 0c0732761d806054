"""The frameworks' own checkers, which a drop-in also runs, so that it never checks less."""

import functools
import threading
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from gradharness.core.errors import CheckFailed

_MODULE_OF = {
    "gradcheck": "torch.autograd.gradcheck",
    "gradgradcheck": "torch.autograd.gradcheck",
    "check_grads": "jax.test_util",
}
_ANY_ERROR = 1e30  # NumPy refuses an infinite tolerance.
_thread = threading.local()


def original(name: str) -> Callable[..., Any]:
    checker: Callable[..., Any] = getattr(import_module(_MODULE_OF[name]), name)
    return checker


def is_running() -> bool:
    """Return whether this thread is inside an original, whose own calls are not adopted."""
    return getattr(_thread, "running", False)


def objection(name: str, arguments: Mapping[str, Any], *, any_error: bool) -> Exception | None:
    """Run the original, and return its exception if it finds a fault.

    With `any_error` it does all of its other tests, but its finite differences decide nothing.
    """
    __tracebackhide__ = True
    was_running, _thread.running = is_running(), True
    try:
        if not any_error:
            original(name)(**arguments)
            return None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Input #.* is not a double precision")
            original(name)(**{**arguments, "atol": _ANY_ERROR})
    except _fault_type(name) as error:
        return error
    finally:
        _thread.running = was_running
    return None


def _fault_type(name: str) -> type[Exception]:
    kind: type[Exception] = getattr(
        import_module(_MODULE_OF[name]), "GradcheckError", AssertionError
    )
    return kind


@functools.cache
def failure_type(name: str) -> type[CheckFailed]:
    """Return a `CheckFailed` that is also what the original raises, which tests may expect."""
    if issubclass(CheckFailed, theirs := _fault_type(name)):
        return CheckFailed

    def as_plain(error: CheckFailed) -> tuple[Any, ...]:
        return CheckFailed, (str(error), error.result)

    members = {"__module__": "gradharness", "__reduce__": as_plain}
    return type("CheckFailed", (CheckFailed, theirs), members)
