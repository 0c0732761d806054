"""What a backend offers if its modules keep state, and its gradients add up in place."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction

Mode: TypeAlias = Literal["no_grad", "inference_mode"]


class Parameters(Protocol):
    """Arrays as an optimiser holds them."""

    def backpropagate(self, outputs: Arrays, cotangents: Cotangents) -> None:
        """Add to the gradients."""

    def gradients(self) -> Cotangents: ...

    def clear_gradients(self) -> None: ...

    def update(self, values: Arrays) -> None:
        """Write other values in place."""


@runtime_checkable
class Trains(Protocol):
    def training(self, arrays: Arrays) -> AbstractContextManager[Parameters]:
        """Return the context in which these arrays are trained."""

    def evaluation(self, mode: Mode) -> AbstractContextManager[object]: ...

    def checkpointed(self, f: FlatFunction, *, reentrant: bool, imitated: bool) -> FlatFunction:
        """Return f under checkpointing. An imitation starts faster, and may fail where it works."""

    def saved_random_state(self) -> Callable[[], object]:
        """Return a function that has the generators draw the same numbers again."""
