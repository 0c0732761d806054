"""What a backend offers if the same code can run on the host, on two GPUs and under autocast."""

from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from gradharness.backends.protocol import Backend, FlatFunction


@runtime_checkable
class DeviceControl(Protocol):
    """Each method raises `Unsupported` if this machine or device cannot do it."""

    def on_host(self) -> Backend:
        """Return this backend with every array on the host, on the same machine."""

    def on_second_device(self) -> Backend:
        """Return this backend with its arrays on a GPU that is not the current one."""

    def safe_on_host(self) -> AbstractContextManager[None]:
        """Raise `Unsupported` inside, before code does what host arrays could not repeat."""

    def autocast(self, f: FlatFunction, dtype: str) -> FlatFunction:
        """Return `f` under autocast to this dtype. Its backward pass runs outside."""
