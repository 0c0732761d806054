"""How each function is differentiated. Complex rules follow torch: `g * conj(f'(x))`."""

import functools
from importlib import import_module
from pkgutil import iter_modules


@functools.cache
def load() -> None:
    """On the first trace only: a run that uses NumPy as its reference needs no rule."""
    for topic in iter_modules(__path__):
        import_module(f"{__name__}.{topic.name}")
