"""Gradient regression tests for NumPy, CuPy, torch and JAX, with device guards on.

The names below are the whole public API. Every submodule is private.

PYTEST_DONT_REWRITE: `gradharness run` imports this before pytest starts, which pytest warns of.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradharness.api.check import check
    from gradharness.api.custom_vjp import custom_vjp
    from gradharness.api.drop_ins.checkers import check_grads, gradcheck, gradgradcheck
    from gradharness.api.guard import guard
    from gradharness.api.placement import accelerator, device_of, namespace, to_device, to_host
    from gradharness.api.simulate import simulate_cuda
    from gradharness.core.errors import CheckFailed, NotVerified
    from gradharness.hooking.recorder import allow_scalar
    from gradharness.suite.check_sizes import check_sizes

__all__ = [
    "CheckFailed",
    "NotVerified",
    "accelerator",
    "allow_scalar",
    "check",
    "check_grads",
    "check_sizes",
    "custom_vjp",
    "device_of",
    "gradcheck",
    "gradgradcheck",
    "guard",
    "namespace",
    "simulate_cuda",
    "to_device",
    "to_host",
]

# Loaded on first use: pytest imports this package in every project that has it installed.
_MODULE_OF = {
    "CheckFailed": "core.errors",
    "NotVerified": "core.errors",
    "accelerator": "api.placement",
    "allow_scalar": "hooking.recorder",
    "check": "api.check",
    "check_grads": "api.drop_ins.checkers",
    "check_sizes": "suite.check_sizes",
    "custom_vjp": "api.custom_vjp",
    "device_of": "api.placement",
    "gradcheck": "api.drop_ins.checkers",
    "gradgradcheck": "api.drop_ins.checkers",
    "guard": "api.guard",
    "namespace": "api.placement",
    "simulate_cuda": "api.simulate",
    "to_device": "api.placement",
    "to_host": "api.placement",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
