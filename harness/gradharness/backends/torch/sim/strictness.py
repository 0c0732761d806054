"""What CUDA refuses and a CPU kernel would not, and what the simulation has to refuse."""

from typing import Any

import torch

from gradharness.backends.torch.sim.memory import DEVICE
from gradharness.errors import Unsupported

_WAY_OUT = "run this on the device 'cuda', or on 'cpu' without the device checks"
DENSE_ONLY = f"the simulated device has no sparse, nested or quantized tensors: {_WAY_OUT}"

# Arguments that may be on the host whatever their shape.
_HOST_ARRAYS = {
    "index": {"indices"},
    "_index_put_impl": {"indices"},
}


class Rules:
    def __init__(self, op: Any) -> None:
        self._name = op._schema.name.removeprefix("aten::").removesuffix("_")
        self._arguments = op._schema.arguments
        self.always = False

    def enforce(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip((a.name for a in self._arguments), args, strict=False)) | kwargs
        if given.get("device") is not None:
            return
        for argument in self._arguments:
            value = given.get(argument.name)
            for tensor in value if isinstance(value, list | tuple) else [value]:
                on_host = isinstance(tensor, torch.Tensor) and tensor.is_cpu
                if on_host and not self._may_be_on_host(argument, tensor):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, {DEVICE} and cpu! ({argument.name} of {self._name} is on cpu)"
                    )

    def _may_be_on_host(self, argument: Any, tensor: Any) -> bool:
        if argument.name in _HOST_ARRAYS.get(self._name, ()):
            return True
        return tensor.ndim == 0 and not argument.is_write


def limit(what: str) -> Unsupported:
    return Unsupported(f"the simulated device {what}: {_WAY_OUT}")


def limit_behind(error: NotImplementedError, operator: str) -> Unsupported | None:
    """The simulation's own limit, if that is what a CPU kernel's error comes to."""
    if "with arguments from the 'CPU' backend" in str(error):
        return limit(f"cannot run {operator}, which has no CPU kernel")
    if any(
        f"not implemented for '{half}'" in str(error)
        for half in ("Half", "BFloat16", "ComplexHalf")
    ):
        return limit(f"cannot run {operator} in half precision, as its CPU kernel cannot")
    return None
