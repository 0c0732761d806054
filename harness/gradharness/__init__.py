"""Gradient regression tests for NumPy, CuPy, torch and JAX, with device guards on.

The names below are the whole public API. Every submodule is private.

PYTEST_DONT_REWRITE: `gradharness run` imports this before pytest starts, which pytest warns of.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradharness.checking import NotVerified, check
    from gradharness.errors import CheckFailed
    from gradharness.guards.block import guard
    from gradharness.guards.recorder import allow_scalar
    from gradharness.placement import accelerator, device_of, namespace, to_device, to_host
    from gradharness.rules import custom_vjp

__all__ = [
    "CheckFailed",
    "NotVerified",
    "accelerator",
    "allow_scalar",
    "check",
    "custom_vjp",
    "device_of",
    "guard",
    "namespace",
    "to_device",
    "to_host",
]

# Loaded on first use: pytest imports this package in every project that has it installed.
_MODULE_OF = {
    "CheckFailed": "errors",
    "NotVerified": "checking",
    "accelerator": "placement",
    "allow_scalar": "guards.recorder",
    "check": "checking",
    "custom_vjp": "rules",
    "device_of": "placement",
    "guard": "guards.block",
    "namespace": "placement",
    "to_device": "placement",
    "to_host": "placement",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
