"""Raising when an operation overflows, as NumPy and JAX can be told to."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradharness.backends.torch import _private


class RaisingOnOverflow(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        was_infinite = _holds_infinity((args, kwargs))
        result = call(*args, **(kwargs or {}))
        if not was_infinite and _holds_infinity(result):
            raise FloatingPointError(f"overflow in {getattr(call, '__name__', call)}")
        return result


def _holds_infinity(tree: Any) -> bool:
    return any(
        abs(leaf) == torch.inf if isinstance(leaf, float) else bool(leaf.isinf().any())
        for leaf in _private.tree_leaves(tree)
        if isinstance(leaf, float | torch.Tensor)
    )
