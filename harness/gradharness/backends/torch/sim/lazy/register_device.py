"""What torch expects of a device besides kernels: a module, generators, autocast and so on."""

import functools
import sys
import types
import weakref
from contextlib import nullcontext
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch.sim import limits
from gradharness.backends.torch.sim.memory import LAZY, is_simulated
from gradharness.hooking.cpython import Function, Interception, intercept_construction
from gradharness.hooking.patching import required

# By address, since a kernel is handed a new Python object for the same generator.
_generators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register() -> None:
    """Make the changes that stay for the rest of the process. They affect no other device."""
    torch.lazy = sys.modules["torch.lazy"] = _device_module()
    torch.serialization.register_package(30, _tag, _restore)
    intercept_construction(torch.Generator, _making_simulated_generators)
    torch.autocast.__init__ = limits.remembering_request(
        _accepting_the_device(torch.autocast.__init__)
    )
    fusable = required(*_private.FUSED_DEVICES)
    setattr(*_private.FUSED_DEVICES, lambda: [*fusable(), LAZY.type])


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
    return str(LAZY) if is_simulated(storage.device) else None


def _restore(storage: Any, location: str) -> Any:
    if not is_simulated(location):
        return None
    as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return as_bytes.to(LAZY).untyped_storage()


class _SimulatedGenerator(torch.Generator):  # type: ignore[misc]
    """A CPU generator that reports the simulated device."""

    device = LAZY

    def __init__(self) -> None:
        _generators[_private.address_of(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Generator, (LAZY,), super().__reduce__()[2]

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


def _accepting_the_device(initialise: Function) -> Function:
    """Let `torch.autocast(x.device.type, enabled=False)` work, and refuse to turn it on."""

    @functools.wraps(initialise)
    def run(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any
    ) -> None:
        if device_type == LAZY.type:
            if enabled:
                limits.refuse("has no autocast")
            device_type = "cpu"
        initialise(self, device_type, dtype, enabled, *args, **kw)

    return run


def _answering_as_cuda(query: Function) -> Function:
    """torch raises for a query about the simulated device's autocast: give CUDA's answer."""

    @_private.untraced
    def run(*args: Any, **kwargs: Any) -> Any:
        return query("cuda") if LAZY.type in (*args, *kwargs.values()) else query(*args, **kwargs)

    return run


AUTOCAST_QUERIES = [
    Interception(query, _answering_as_cuda)
    for query in (torch.is_autocast_enabled, torch.get_autocast_dtype)
]
