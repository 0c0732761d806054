"""The numbers that decide between pass and fail."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None  # None: derived from the dtype and the reference's own error
    atol: float | None = None
