"""`torch.cuda`'s streams and events, on torch's generic ones."""

import time
from typing import Any, Self

import torch


class Stream(torch.Stream):  # type: ignore[misc]
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Self:
        if identity:
            stream: Self = super().__new__(cls, **identity)
        else:
            with torch.cuda.device(device):
                stream = super().__new__(cls, "cuda", priority=priority)
            stream.priority = priority
        return stream

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def wait_event(self, event: Any) -> None:
        """Do nothing: all work is done when its call returns."""

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        """Return at once."""


class Event(torch.Event):  # type: ignore[misc]
    _time: float | None = None

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Self:
        event: Self = super().__new__(cls, "cuda", enable_timing=enable_timing)
        event._is_timed = enable_timing
        return event

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end._time - self._time) * 1000

    def synchronize(self) -> None:
        """Return at once."""
