"""How each function is differentiated. Complex rules follow torch: `g * conj(f'(x))`."""

import functools
from importlib import import_module

_TOPICS = "elementwise shapes indexing creation reductions products norms linalg fft methods"


@functools.cache
def load() -> None:
    """On the first trace only: a run that uses NumPy as its reference needs no rule."""
    for topic in _TOPICS.split():
        import_module(f"{__name__}.{topic}")
