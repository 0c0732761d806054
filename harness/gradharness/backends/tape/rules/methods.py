"""The methods of a traced array. Most are the functions of the same name."""

from typing import Any

from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite

_SAME = """all any argmax argmin argsort conj conjugate cumprod cumsum diagonal max mean min nonzero
    prod ptp ravel round searchsorted squeeze std sum swapaxes var"""

for _name in _SAME.split():
    composite(f".{_name}")(getattr(xp, _name))


def _packed(sizes: tuple[Any, ...]) -> Any:
    """`x.reshape(2, 3)` means `x.reshape((2, 3))`."""
    return sizes[0] if len(sizes) == 1 else sizes


composite(".reshape")(lambda x, *shape, **options: xp.reshape(x, _packed(shape), **options))
composite(".transpose")(lambda x, *axes: xp.transpose(x, _packed(axes) if axes else None))
composite(".flatten")(lambda x, order="C": xp.copy(xp.ravel(x, order)))
composite(".copy")(lambda x, order="C": xp.copy(x, order=order))
composite(".sort")(lambda x, axis=-1: xp.copyto(x, xp.sort(x, axis)))
