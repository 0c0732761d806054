"""`torch.Generator` for the simulated device: a CPU generator that says otherwise."""

import weakref
from typing import Any

import torch

from gradharness.backends.torch.sim.memory import DEVICE, is_simulated

# By address, since a kernel is handed a new Python object for the same generator.
_simulated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """Stands in for `torch.Generator`, and gives the real thing for any other device."""

    __module__ = "torch"  # so that a pickle loads without us
    device = DEVICE

    def __new__(cls, device: Any = "cpu") -> Any:
        if not is_simulated(device):
            return torch._C.Generator(device)
        generator = super().__new__(cls)
        _simulated[generator._cdata] = generator
        return generator

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (DEVICE,), super().__reduce__()[2]

    def clone_state(self) -> Any:
        return Generator(DEVICE).set_state(self.get_state())


def is_on_device(generator: Any) -> bool:
    return generator._cdata in _simulated
