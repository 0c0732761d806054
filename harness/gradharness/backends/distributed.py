"""What a backend provides to run f on several ranks, and what it reports of their arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from gradharness.backends.protocol import Arrays, Backend, FlatFunction
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.ranks import Placement, Placements, Ranks
from gradharness.core.source_lines import Site
from gradharness.core.trees import Flat

T = TypeVar("T")
Call: TypeAlias = Callable[[Arrays], Any]  # from one array for each leaf, to what f returns

DISTRIBUTED = ("torch", "jax")  # Each has a module `distributed`, which is an `Engine`.


@dataclass(frozen=True)
class Parts:
    """What each rank holds of one array."""

    mesh: Mapping[str, int]
    placements: Placements
    values: Mapping[int, HostArray]  # by rank, in the order of the mesh


@dataclass
class RankLog:
    """What the ranks held and did in one forward and backward pass. Arrays go by their paths."""

    outputs: dict[str, Parts] = field(default_factory=dict)
    gradients: dict[str, Parts] = field(default_factory=dict)
    # Gradients that are laid out otherwise than their inputs: how, and the line that did it if
    # that was the user's choice rather than a compiler's.
    misplaced: dict[str, tuple[str, Site | None]] = field(default_factory=dict)
    # Forward sums over ranks, by line, with the number of ranks: of the result of that same sum,
    # and of values that the ranks happen to hold alike.
    doubled_sums: dict[Site | None, int] = field(default_factory=dict)
    sums_of_replicas: dict[Site | None, int] = field(default_factory=dict)


class Engine(Protocol):
    def placed(self, backend: Backend, leaves: Sequence[Leaf], ranks: Ranks) -> Sequence[Leaf]:
        """Return the leaves as the function from `on_ranks` needs them."""

    def on_ranks(self, backend: Backend, call: Call, leaves: Sequence[Leaf], ranks: Ranks) -> Call:
        """Return what all the ranks compute together, from whole arrays to whole arrays."""

    def on_one_device(self, call: Call) -> Call:
        """Return a plain function, made to accept the leaves that `placed` gives."""

    def logged(
        self,
        both_passes: Callable[[Arrays], tuple[Arrays, Arrays]],
        forward: FlatFunction,
        leaves: Sequence[Leaf],
        output_paths: Sequence[str],
        arrays: Arrays,
    ) -> RankLog:
        """Run both passes on the inputs and cotangents in `arrays`, and log what the ranks did."""


def engine_of(backend: Backend) -> Engine:
    if backend.name not in DISTRIBUTED:
        raise Unsupported(f"{backend.name} has no ranks: only torch and JAX do")
    return cast(Engine, import_module(f"gradharness.backends.{backend.name}.distributed"))


class RanksDisagree(RuntimeError):
    """The ranks do not make the same collective calls, or their arrays do not fit together."""

    def __init__(self, message: str, site: Site | None = None) -> None:
        super().__init__(message)
        self.site = site


class Deadlock(RanksDisagree):
    """No rank raises, but they do not make the same calls, so that a real job would hang."""


def ndims_of(flat: Flat) -> dict[str, int]:
    return {path: array.ndim for path, array in zip(flat.paths, flat.arrays, strict=True)}


def joined(parts: Sequence[T], sizes: Sequence[int], join: Callable[[int, Sequence[T]], T]) -> T:
    """Join the ranks' parts into one, calling `join(axis, group)` along the last axis first."""
    for axis, size in reversed(list(enumerate(sizes))):
        parts = [join(axis, parts[at : at + size]) for at in range(0, len(parts), size)]
    return parts[0]


def combined(xp: Any, placement: Placement, group: Sequence[Any]) -> Any:
    """Return the array that these are the parts of. The first replica stands for the others."""
    if placement.kind == "shard":
        return xp.concatenate(list(group), placement.axis)
    if placement.kind == "replicate":
        return group[0]
    total = sum(group[1:], group[0])
    return total / len(group) if placement.mean else total


_log: ContextVar[RankLog | None] = ContextVar("log", default=None)
current_log = _log.get


@contextmanager
def logging_ranks() -> Iterator[RankLog]:
    token = _log.set(log := RankLog())
    try:
        yield log
    finally:
        _log.reset(token)
