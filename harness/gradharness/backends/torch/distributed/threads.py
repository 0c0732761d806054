"""Ranks as threads that take turns.

One rank runs at a time, until it has to wait for another. So every run is the same, each rank has
its own random state, and a deadlock is seen at once: no rank can go on.
"""

import contextvars
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from gradharness.backends.distributed import Deadlock, RanksDisagree
from gradharness.backends.torch.distributed import _private
from gradharness.backends.torch.settings import saved_random_state
from gradharness.core.errors import HarnessError, Unsupported
from gradharness.core.source_lines import Site, raising_site
from gradharness.hooking.recorder import Recorder, isolated, listeners, listening, quiet

T = TypeVar("T")


class Call(NamedTuple):
    """A rank's call of a collective, as a finding describes it."""

    what: str
    site: Site | None

    def __str__(self) -> str:
        return self.what + _at(self.site)


class _Cancelled(BaseException):
    """Unwinds a rank that waits for one that will never come."""


@dataclass(eq=False)
class _Turns:
    """One rank's progress through a job."""

    rank: int
    restore_random_state: Callable[[], object]
    to_rank: SimpleQueue[bool] = field(default_factory=SimpleQueue)  # False cancels it
    to_driver: SimpleQueue[None] = field(default_factory=SimpleQueue)
    can_go_on: Callable[[], bool] = lambda: True
    waiting_in: Call | None = None
    done: bool = False
    result: Any = None
    error: BaseException | None = None

    def take_turn(self, *, go_on: bool = True) -> None:
        self.restore_random_state()
        self.to_rank.put(go_on)
        self.to_driver.get()
        self.restore_random_state = _random_state()

    def state(self) -> str:
        if (error := self.error) is not None and not isinstance(error, _Cancelled):
            text = next(iter(str(error).strip().splitlines()), "")
            return f"raises {type(error).__name__}: {text}{_at(raising_site(error))}"
        return f"waits in {self.waiting_in}" if self.waiting_in else "has finished the pass"


class _Local(threading.local):
    turns: _Turns | None = None


_local = _Local()


def current_rank() -> int:
    if _local.turns is None:
        raise Unsupported("a process group is used outside its rank's own thread")
    return _local.turns.rank


def wait_until(condition: Callable[[], bool], call: Call) -> None:
    """Let the other ranks run until the condition holds. It is evaluated between their turns."""
    current_rank()
    turns = _local.turns
    assert turns is not None
    turns.can_go_on, turns.waiting_in = condition, call
    turns.to_driver.put(None)
    if not turns.to_rank.get():
        raise _Cancelled
    turns.waiting_in = None


class Threads:
    """A lasting thread for each rank, since torch keeps a rank's process groups with its thread."""

    def __init__(self, count: int) -> None:
        self._threads = [ThreadPoolExecutor(1, f"rank-{rank}") for rank in range(count)]

    def run(self, job: Callable[[int], T]) -> list[T]:
        """Return `job(rank)` for each rank, run in the calling thread's modes and contexts."""
        if _local.turns is not None:
            raise Unsupported("a rank cannot start ranks of its own")
        modes, state = _Modes.of_this_thread(), _random_state()
        ranks = [_Turns(rank, state) for rank in range(len(self._threads))]
        for thread, turns in zip(self._threads, ranks, strict=True):
            thread.submit(contextvars.copy_context().run, _serve, turns, modes, job)
        try:
            with unseen():
                while ready := [turns for turns in ranks if not turns.done and turns.can_go_on()]:
                    for turns in ready:
                        turns.take_turn()
        except KeyboardInterrupt:
            for turns in ranks:  # The one that is running stops at its next collective.
                turns.to_rank.put(False)
            raise
        except BaseException:
            _cancel(ranks)
            raise
        _cancel(ranks)
        ranks[0].restore_random_state()
        _raise_if_any_failed(ranks)
        return [turns.result for turns in ranks]


def _serve(turns: _Turns, modes: "_Modes", job: Callable[[int], Any]) -> None:
    _local.turns = turns
    try:
        if turns.to_rank.get():
            with modes.entered():
                turns.result = job(turns.rank)
    except BaseException as error:
        turns.error = error
    finally:
        _local.turns, turns.done = None, True
        turns.to_driver.put(None)


def _cancel(ranks: Sequence[_Turns]) -> None:
    for turns in ranks:
        waiting_in = turns.waiting_in
        if not turns.done:
            while not turns.done:
                turns.take_turn(go_on=False)
            turns.error, turns.waiting_in = _Cancelled(), waiting_in


def _raise_if_any_failed(ranks: Sequence[_Turns]) -> None:
    errors = [t.error for t in ranks if t.error and not isinstance(t.error, _Cancelled)]
    for error in errors:
        if isinstance(error, Unsupported | HarnessError | KeyboardInterrupt):
            raise error
    if len(errors) == len(ranks) and len({(type(e), raising_site(e)) for e in errors}) == 1:
        raise errors[0]  # It has nothing to do with there being several ranks.
    states = each_rank({turns.rank: turns.state() for turns in ranks})
    if errors:
        message = f"not every rank gets through the pass\n{states}"
        raise RanksDisagree(message, raising_site(errors[0])) from errors[0]
    if waiting := [turns.waiting_in for turns in ranks if turns.waiting_in]:
        raise Deadlock(f"the ranks would hang\n{states}", waiting[0].site)


def each_rank(states: dict[int, str]) -> str:
    """Return a line for each rank, or one for those of which the same is said."""
    groups: dict[str, list[str]] = {}
    for rank, state in states.items():
        groups.setdefault(state, []).append(str(rank))
    return "\n".join(
        f"{'each of ranks' if len(ranks) > 1 else 'rank'} {', '.join(ranks)} {state}"
        for state, ranks in groups.items()
    )


def _at(site: Site | None) -> str:
    return f" at {Path(site.file).name}:{site.line}" if site else ""


def _random_state() -> Callable[[], object]:
    python, numpy, restore = random.getstate(), np.random.get_state(), saved_random_state()

    def restore_all() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        restore()

    return restore_all


class _Modes(NamedTuple):
    """What holds for one thread only, and so has to be carried over to the ranks."""

    grad: bool
    inference: bool
    autocast: dict[str, Any]
    of_functions: list[Any]
    of_dispatch: list[Any]
    recorders: list[Recorder]

    @classmethod
    def of_this_thread(cls) -> "_Modes":
        casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            {device: torch.get_autocast_dtype(device) for device in casting},
            _private.function_modes(),
            _private.dispatch_modes(),
            list(listeners()),
        )

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(isolated(self.recorders[0]) if self.recorders else quiet())
            for recorder in self.recorders[1:]:
                stack.enter_context(listening(recorder))
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            for mode in self.of_functions:
                _private.push_function_mode(mode)
                stack.callback(_private.pop_function_mode)
            for mode in self.of_dispatch:
                _private.push_dispatch_mode(mode)
                stack.callback(_private.pop_dispatch_mode)
            yield


def _outside_modes() -> ExitStack:
    """Return a context in which no function mode or dispatch mode sees what we do to tensors."""
    stack = ExitStack()
    for _ in _private.function_modes():
        stack.callback(_private.push_function_mode, _private.pop_function_mode())
    for _ in _private.dispatch_modes():
        stack.callback(_private.push_dispatch_mode, _private.pop_dispatch_mode())
    return stack


@contextmanager
def unseen() -> Iterator[None]:
    """Hide our own work on tensors from the guards, from autograd and from every mode."""
    with _outside_modes(), quiet(), torch.no_grad():
        yield
