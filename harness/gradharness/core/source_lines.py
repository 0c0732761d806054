"""Finding the line of the user's code that is responsible for something."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import NamedTuple

_FRAMEWORKS = frozenset(
    {"array_api_compat", "cupy", "cupyx", "jax", "jaxlib", "numpy", "scipy", "torch", "triton"}
)
# These act on their caller's behalf: `at(x)[0].set(1)` is the caller's write of one element.
_PROXIES = frozenset({"array_api_extra", "gradharness"})
_RUNNERS = frozenset({"_pytest", "execnet", "hypothesis", "optree", "pluggy", "pytest", "xdist"})
_NOT_THE_USERS = _FRAMEWORKS | _PROXIES | _RUNNERS | sys.stdlib_module_names

# These modules call the code under test, so no frame beyond them is to blame.
_BOUNDARIES = frozenset(
    {"gradharness.run.observe", "gradharness.checks.runner", "gradharness.run.arming"}
)


class Site(NamedTuple):
    file: str
    line: int


def user_site() -> Site | None:
    """Return the innermost line of the user's code on the stack, within the pass being run."""
    # A plain loop that works out one line number: this runs for every node of a guarded graph.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (module := frame.f_globals.get("__name__")) not in _BOUNDARIES:
        if is_users(module):
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def raising_site(error: BaseException) -> Site | None:
    """Return the innermost line of the user's code that an exception came through."""
    frames = reversed(list(_described(walk_tb(error.__traceback__))))
    return site_among(frame for frame in frames if frame[0] not in _BOUNDARIES)


def site_among(frames: Iterable[tuple[str, str, int]]) -> Site | None:
    """Return the user's first line among (module, file, line) frames, given innermost first."""
    for module, file, line in frames:
        if module in _BOUNDARIES:
            break
        if is_users(module):
            return Site(file, line)
    return None


def called_by_framework() -> bool:
    """Return whether the calling hook was reached from a framework's own source."""
    for module, _, _ in _described(walk_stack(sys._getframe(1))):
        if module in _BOUNDARIES:
            break
        if (package := module.partition(".")[0]) not in _PROXIES:
            return package in _FRAMEWORKS
    return False


def called_on_import() -> bool:
    """Return whether the calling hook was reached by an import in the code under test."""
    modules = (module for module, _, _ in _described(walk_stack(sys._getframe(2))))
    inside = takewhile(lambda module: not module.startswith("gradharness."), modules)
    return any(module.startswith("importlib.") for module in inside)


@functools.lru_cache(maxsize=4096)
def is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _NOT_THE_USERS


def _described(frames: Iterable[tuple[FrameType, int]]) -> Iterator[tuple[str, str, int]]:
    for frame, line in frames:
        yield str(frame.f_globals.get("__name__", "")), frame.f_code.co_filename, line


def definition_site(function: object) -> Site | None:
    """Return where a function, or a callable object's `forward` or `__call__`, is defined."""
    for candidate in (function, getattr(function, "forward", None), type(function).__call__):
        while isinstance(candidate, functools.partial):
            candidate = candidate.func
        written = inspect.unwrap(candidate) if callable(candidate) else None
        if (code := getattr(written, "__code__", None)) is not None:
            users = is_users(getattr(written, "__module__", None))
            return Site(code.co_filename, code.co_firstlineno) if users else None
    return None


def positional_names(function: Callable[..., object]) -> list[str]:
    """Return the names of a function's positional parameters; none for a built-in function."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
