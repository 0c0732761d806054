"""The options of a run that change what an item does."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradharness.core.names import DeviceChoice

if TYPE_CHECKING:  # pytest imports this module in every project, so it has to be light.
    from gradharness.suite.accepted.ratchet import Ratchet


@dataclass(frozen=True)
class Settings:
    device: DeviceChoice = "auto"
    seed: int = 0
    fuzz: int | None = None  # draws for each item; None leaves it to the case
    strict: bool = False
    ratchet: "Ratchet | None" = None

    def as_options(self) -> list[str]:
        """Return the command-line options that give these settings."""
        return [
            *([f"--grad-device={self.device}"] if self.device != "auto" else []),
            *([f"--grad-seed={self.seed}"] if self.seed else []),
            *([f"--grad-fuzz={self.fuzz}"] if self.fuzz is not None else []),
            *(["--grad-strict"] if self.strict else []),
        ]
