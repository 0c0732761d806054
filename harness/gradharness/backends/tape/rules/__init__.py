"""The derivative rules. `g` is the cotangent. Complex rules follow torch: `g * conj(f'(x))`."""

import functools
from importlib import import_module
from pkgutil import iter_modules


@functools.cache
def load() -> None:
    """Import the rules. This waits for the first trace, since a NumPy reference needs none."""
    for topic in iter_modules(__path__):
        import_module(f"{__name__}.{topic.name}")
