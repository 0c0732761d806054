"""What torch expects of a device besides kernels: a module, generators, loading, fused optimisers.

All of it stays for the rest of the process, and none of it changes what other devices do.
"""

import sys
import types
import weakref
from contextlib import nullcontext
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.sim.memory import DEVICE, is_simulated
from gradharness.hooking.cpython import Function, intercept_construction
from gradharness.hooking.patching import required

# By address, since a kernel is handed a new Python object for the same generator.
_generators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register() -> None:
    torch.lazy = sys.modules["torch.lazy"] = _device_module()
    torch.serialization.register_package(30, _tag, _restore)
    intercept_construction(torch.Generator, _making_simulated_generators)
    fusable = required(*_private.FUSED_DEVICES)
    setattr(*_private.FUSED_DEVICES, lambda: [*fusable(), DEVICE.type])


def _device_module() -> types.ModuleType:
    """Return the counterpart of `torch.cuda`. Random numbers come from the CPU's generator."""
    module = types.ModuleType("torch.lazy")
    vars(module).update(
        _initialized=False,  # So a checkpoint saves no random state but the CPU's.
        is_available=lambda: True,
        device=lambda device: nullcontext(),
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
        empty_cache=lambda: None,
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=torch.default_generator.manual_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module


def _tag(storage: Any) -> str | None:
    return str(DEVICE) if is_simulated(storage.device) else None


def _restore(storage: Any, location: str) -> Any:
    if not is_simulated(location):
        return None
    as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return as_bytes.to(DEVICE).untyped_storage()


class _SimulatedGenerator(torch.Generator):  # type: ignore[misc]
    """A CPU generator that reports the simulated device."""

    device = DEVICE

    def __init__(self) -> None:
        _generators[_private.address_of(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Generator, (DEVICE,), super().__reduce__()[2]

    def clone_state(self) -> Any:
        return _SimulatedGenerator().set_state(self.get_state())


def _making_simulated_generators(construct: Function) -> Function:
    @_private.untraced
    def run(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.Generator and any(map(is_simulated, (*args, *kwargs.values()))):
            return _SimulatedGenerator()
        return construct(cls, *args, **kwargs)

    return run


def is_simulated_generator(generator: Any) -> bool:
    return _private.address_of(generator) in _generators
