"""The exceptions that cross module boundaries."""

from gradharness.results import Result


class CheckFailed(AssertionError):
    """A check or a guard failed. `result` holds every finding."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type["CheckFailed"], tuple[str, Result]]:
        return type(self), (str(self), self.result)


class Unavailable(RuntimeError):
    """A backend or device cannot be had on this machine."""


class Unsupported(NotImplementedError):
    """A backend or a simulated device cannot do this. It says nothing about the user's code."""


class GuardDisarmed(RuntimeError):
    """A guard did not fire when tripped on purpose, so its silence would prove nothing."""


class BadCotangent(TypeError):
    """A hand-written backward rule returned something that no pass can go on with."""
