"""The exceptions that cross module boundaries."""

from typing import Self

from gradharness.core.results import Result


class _WithResult(AssertionError):
    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type[Self], tuple[str, Result]]:
        return type(self), (str(self), self.result)


class CheckFailed(_WithResult):
    """A check or a guard failed. `result` holds every finding."""


class NotVerified(_WithResult):
    """`check` found nothing wrong, but could not verify all that it was asked to."""


class Unavailable(RuntimeError):
    """A backend or device is not available on this machine."""


class Unsupported(NotImplementedError):
    """A backend or a simulated device cannot do this. It says nothing about the user's code."""


class HarnessError(RuntimeError):
    """gradharness itself does not work here. It says nothing about the user's code."""


class GuardDisarmed(HarnessError):
    """A hook cannot be installed, or did not fire when tripped on purpose."""


class BadCotangent(TypeError):
    """A hand-written backward rule returned something that the backward pass cannot use."""
