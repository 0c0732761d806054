"""Refusing what CUDA refuses and a CPU kernel accepts, as measured on torch's operator samples."""

from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.sim.memory import DEVICE
from gradharness.backends.torch.sim.register_device import is_simulated_generator
from gradharness.core.trees import Array

# Operators that take a 0-d host tensor for any argument that they only read.
_TAKE_HOST_SCALARS = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "fmod", "remainder", "pow", "ldexp"),
    *("atan2", "copysign", "hypot", "heaviside", "xlogy", "fmax", "fmin", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "linspace", "logspace"),
}
_FAMILIES_TAKING_HOST_SCALARS = ("bitwise_", "logical_", "special_", "__", "_foreach_", "_fused_")
# By operator, the arguments that may be a 0-d host tensor, and those that may have any shape.
_HOST_SCALARS = {
    **dict.fromkeys(("fill", "masked_fill", "index_fill"), ("value",)),
    "addcmul": ("tensor2",),
    "lerp": ("weight",),
    "linalg_pinv": ("atol", "rtol"),
}
_HOST_ARRAYS = {
    **dict.fromkeys(("index", "_index_put_impl"), ("indices",)),
    **dict.fromkeys(("_ctc_loss", "_ctc_loss_backward"), ("input_lengths", "target_lengths")),
    **dict.fromkeys(("_foreach_addcmul", "_foreach_addcdiv"), ("scalars",)),
}

_NOT_FOR_INTEGERS = {
    *("mm", "bmm", "addmm", "addmv", "addbmm", "baddbmm", "dot", "vdot", "convolution"),
    *("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"),
}
_NOT_ON_CUDA = {"histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_tensors"}


class Strictness:
    """The checks for one operator. Unless `always`, only a host tensor can fail them."""

    def __init__(self, op: Any) -> None:
        schema = _private.schema_of(op)
        namespace, _, name = schema.name.partition("::")
        self._name = name.removesuffix("_")
        self._arguments = schema.arguments
        self._names = [argument.name for argument in self._arguments]
        self._takes_host_scalars = (
            namespace != "aten"
            or self._name in _TAKE_HOST_SCALARS
            or name.startswith(_FAMILIES_TAKING_HOST_SCALARS)
        )
        self.always = bool(
            self._name in _NOT_FOR_INTEGERS | _NOT_ON_CUDA
            or {"generator", "driver"}.intersection(self._names)
        )

    def enforce(self, args: tuple[Any, ...], kwargs: dict[str, Any], any_on_host: bool) -> None:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if any_on_host:
            self._enforce_placement(given)
        if (generator := given.get("generator")) and not is_simulated_generator(generator):
            raise RuntimeError(
                f"Expected a '{DEVICE.type}' device type for generator but found 'cpu'"
            )
        if given.get("driver") not in (None, "gels") and self._name == "linalg_lstsq":
            raise RuntimeError(
                "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA"
            )
        if self._name in _NOT_ON_CUDA:
            raise NotImplementedError(f"{self._name} is not implemented on CUDA")
        if self._name in _NOT_FOR_INTEGERS and args[0].numel():
            dtype = args[0].dtype
            if not (dtype.is_floating_point or dtype.is_complex):
                raise NotImplementedError(f"{self._name} is not implemented for {dtype} on CUDA")

    def _enforce_placement(self, given: dict[str, Any]) -> None:
        for argument in self._arguments:
            value = given.get(argument.name)
            for tensor in value if isinstance(value, list | tuple) else [value]:
                on_host = isinstance(tensor, torch.Tensor) and tensor.is_cpu
                if on_host and not self._may_be_on_host(argument, tensor):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, {DEVICE} and cpu! (`{argument.name}` of {self._name} is on cpu)"
                    )

    def _may_be_on_host(self, argument: Any, tensor: Array) -> bool:
        if argument.name in _HOST_ARRAYS.get(self._name, ()):
            return True
        if argument.name == "values" and tensor.numel() == 1 and self._name == "_index_put_impl":
            return True  # With a mask, it is taken for the value to fill in.
        if tensor.ndim or argument.is_write:
            return False
        return self._takes_host_scalars or argument.name in _HOST_SCALARS.get(self._name, ())
