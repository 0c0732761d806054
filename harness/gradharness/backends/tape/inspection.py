"""Looking inside a function on the tape. The Array API has no modules, and no way to detach."""

from gradharness.backends.inspection import Inspector, Keep
from gradharness.backends.protocol import Arrays, Backend
from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.tracer import has_edge, plain


def create(backend: Backend) -> Inspector:
    return _TapeInspector(backend)


class _TapeInspector(Inspector):
    widens_only_traced = True  # `ndarray.astype` cannot be patched.

    def tap(self, arrays: Arrays, keep: Keep) -> Arrays:
        keep([xp.copy(plain(array)) for array in arrays], [has_edge(array) for array in arrays])
        return arrays
