"""A dispatch mode that also sees what the user's own operators do inside."""

import functools
import operator
from typing import Any

import torch

from gradharness.backends.torch import _private


class EnteringCustomOps(_private.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True
    tensor_types: tuple[type, ...] = ()  # the subclasses that need no say in such an operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping the compiler would import it.

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run any operator but one that was defined in Python."""
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        custom = not isinstance(op, _private.HigherOrderOperator) and _private.is_python_defined(op)
        if not (custom and tensors and {*types} <= {*self.tensor_types}):
            return self.run(op, args, kwargs)
        keys = functools.reduce(operator.or_, map(_private.dispatch_keys, tensors))
        with self:
            return _private.redispatcher_of(op)(keys & _private.KEYS_BELOW_MODES, *args, **kwargs)
