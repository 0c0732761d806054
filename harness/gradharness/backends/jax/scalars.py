"""The Python and NumPy numbers among a call's arguments, which JAX differentiates like arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def with_scalars_as_arrays(args: Sequence[Any]) -> tuple[Any, ...]:
    """Return the arguments with a 0-d array for each inexact number in their pytrees."""
    with jax.transfer_guard("allow"):
        return tuple(map(_converted, args))


def _converted(argument: Any) -> Any:
    try:
        leaves, structure = jax.tree.flatten(argument)
    except (TypeError, ValueError):  # JAX cannot take it apart, as a dict with unsortable keys.
        return argument
    if not any(map(_is_scalar, leaves)):
        return argument
    return structure.unflatten(jnp.asarray(x) if _is_scalar(x) else x for x in leaves)


def _is_scalar(value: object) -> bool:
    return isinstance(value, float | complex | np.inexact)
