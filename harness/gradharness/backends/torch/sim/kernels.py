"""The simulated device's kernels: each operator runs its CPU kernel on the memory behind."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from gradharness.backends.torch.sim import limits
from gradharness.backends.torch.sim.memory import CPU_KEY, DEVICE, on_device, on_host, point
from gradharness.backends.torch.sim.strictness import Strictness
from gradharness.backends.torch.untraced import untraced
from gradharness.core.trees import Array

_HOST = torch.device("cpu")
_Tensor = torch.Tensor


class Kernel:
    """One operator on the simulated device, with what its schema says worked out once."""

    launches: ClassVar[int] = 0
    # By operator, what the guards put in front of it; each is called with the kernel first.
    interposed: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init__(self, op: Any) -> None:
        schema = op._schema
        self._op, self._name = op, op.name().removeprefix("aten::")
        self._on_cpu = op._handle.redispatch_boxed
        self._writes, self._is_custom = schema.is_mutable, op.namespace != "aten"
        tensors = [(i, a) for i, a in enumerate(schema.arguments) if "Tensor" in str(a.type)]
        self._positions = [i for i, argument in tensors if not argument.kwarg_only]
        self._keywords = [argument.name for _, argument in tensors if argument.kwarg_only]
        self._strictness = Strictness(op)

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        Kernel.launches += 1
        if self._is_custom:
            limits.note_other_kernel(self._op)
        with torch._C.DisableTorchFunction():
            if self.interposed and (hook := self.interposed.get(self._name)):
                return hook(self.run, *args, **kwargs)
            return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        operands = _Operands()
        lowered, options = list(args), kwargs.copy()
        for position in self._positions:
            if position < len(args):
                lowered[position] = operands.lower(args[position])
        for name in self._keywords:
            if name in kwargs:
                options[name] = operands.lower(kwargs[name])
        target = kwargs.get("device")
        leaves_device = target is not None and target.type != DEVICE.type
        if target is not None and not leaves_device:
            options["device"] = _HOST
        if operands.any_on_host or self._strictness.always:
            self._strictness.enforce(args, kwargs, operands.any_on_host)
        try:
            if operands.any_number:  # Only the Python binding can wrap a number as torch did.
                result = self._op.overloadpacket(*lowered, **options)
            else:
                result = self._on_cpu(CPU_KEY, *lowered, **options)
        except RuntimeError as error:
            limits.refuse_if_limit(error)
            raise
        if leaves_device:
            return result
        return operands.lift_written(result) if self._writes else operands.lift(result)


class _Operands:
    """One call's tensors, on their way to the host and back."""

    __slots__ = ("any_number", "any_on_host", "pairs")

    def __init__(self) -> None:
        self.pairs: list[tuple[Array, Array]] = []  # (device, host)
        self.any_on_host = self.any_number = False

    def lower(self, value: Any, number: bool = True) -> Any:
        if isinstance(value, _Tensor):
            if value.is_cpu:
                self.any_on_host = True
                return value
            # One host tensor for each, since some kernels ask whether two arguments are the same.
            # None asks that of a long list, where looking would take quadratic time.
            for tensor, host in self.pairs[:4]:
                if tensor is value:
                    return host
            host = on_host(value)
            self.pairs.append((value, host))
            return host
        if type(value) in (list, tuple):
            return [self.lower(item, number=False) for item in value]
        if number and value is not None:
            self.any_number = True
        return value

    def lift(self, value: Any) -> Any:
        if isinstance(value, _Tensor):
            if value.layout != torch.strided or value.is_quantized or value.is_nested:
                limits.refuse_layout()
            return on_device(value, self._storage_over(value))
        if type(value) in (list, tuple):
            return type(value)(map(self.lift, value))
        return value

    def lift_written(self, value: Any) -> Any:
        """As `lift`, for an operator that may return an argument, perhaps resized."""
        if type(value) in (list, tuple):
            return type(value)(map(self.lift_written, value))
        for tensor, host in self.pairs:
            if host is value:
                point(tensor, host, self._storage_over(host))
                return tensor
        return self.lift(value)

    def _storage_over(self, result: Array) -> Any:
        """The storage of the argument that `result` is a view of, if it is one."""
        memory = result.untyped_storage()
        for tensor, host in self.pairs:
            if host.untyped_storage() is memory:
                return tensor.untyped_storage()
        return None


_kernels: dict[int, Kernel] = {}  # by the operator's id, which hashes faster than it does


@untraced
def run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    kernel = _kernels.get(id(op)) or _kernels.setdefault(id(op), Kernel(op))
    return kernel(*args, **kwargs)
