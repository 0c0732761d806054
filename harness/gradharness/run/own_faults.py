"""Telling a fault in gradharness from one in the user's code, by a control run."""

from collections.abc import Callable
from traceback import walk_tb

import numpy as np

from gradharness.backends.protocol import Backend
from gradharness.core.errors import BadCotangent, CheckFailed, HarnessError, Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.once import once
from gradharness.core.source_lines import is_users
from gradharness.hooking.recorder import Recorder
from gradharness.run.cotangents import ONES
from gradharness.run.observe import RunFailed, observe
from gradharness.run.problem import Function


@once
def require_working(backend: Backend) -> None:
    """Raise `HarnessError` if even a square cannot be differentiated on this backend.

    This comes before the user's code, since an error on a GPU can spoil all that follows it.
    """
    square = Function(backend, lambda arrays: arrays[0] * arrays[0])
    try:
        observe(square, [Leaf("x", np.ones(2, np.float32), "float32")], ONES.make, seed=0)
    except RunFailed as failure:
        raise HarnessError(
            f"x * x cannot be differentiated on {backend.name} ({backend.device}): {failure}"
        ) from failure.error


def responds(backend: Backend) -> bool:
    """Release the backend's cached memory, and return whether its device still works."""
    try:
        backend.release_memory()
        backend.fetch(backend.put(Leaf("probe", np.zeros(1, np.float32), "float32")))
    except Exception:
        return False
    return True


def blame_hooks(
    failure: RunFailed, backend: Backend, rerun: Callable[[Recorder | None], object]
) -> None:
    """Raise `HarnessError` if a guarded run raises only because the hooks are installed."""

    def raises(recorder: Recorder | None) -> bool:
        try:
            rerun(recorder)
        except (RunFailed, Unsupported):
            return True
        return False

    *_, (innermost, _) = walk_tb(failure.error.__traceback__)
    on_purpose = isinstance(failure.error, BadCotangent | CheckFailed)
    if (
        on_purpose
        or backend.classify(failure.error)
        or is_users(innermost.f_globals.get("__name__"))
    ):
        return
    # The second guarded run rules out code that merely fails on its first call.
    if not raises(None) and raises(Recorder()):
        raise HarnessError(
            f"f runs on {backend.name} ({backend.device}), but under the guards it raises {failure}"
        ) from failure.error
