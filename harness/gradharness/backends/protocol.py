"""What the harness asks of a framework. Everything here works on flat lists of arrays."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from gradharness.core.dtypes import HostArray
from gradharness.core.leaves import PLAIN_VIEW, Leaf, View
from gradharness.core.names import BackendName, Device, Layout, Phase, Place
from gradharness.core.results import ArrayInfo
from gradharness.core.source_lines import Site, user_site
from gradharness.core.trees import Array, Node
from gradharness.hooking.recorder import Recorder

Arrays: TypeAlias = Sequence[Array]
Cotangents: TypeAlias = Sequence[Array | None]  # None stands for zero
FlatFunction: TypeAlias = Callable[[Arrays], Arrays]
Pullback: TypeAlias = Callable[[Cotangents], Cotangents]
FlatRule: TypeAlias = Callable[[Arrays, Arrays], Cotangents]  # (cotangents, inputs)
# Whether gradients flow from an output. If not, the user's code may have said that none are owed.
Connection: TypeAlias = Literal["connected", "detached", "waived"]


@dataclass(frozen=True)
class Partial:
    """`f` with some arguments held fixed. Not a closure, so that a backend can look inside."""

    f: FlatFunction
    arrays: Arrays
    varying: tuple[bool, ...]

    def __call__(self, primals: Arrays) -> Arrays:
        new, pairs = iter(primals), zip(self.arrays, self.varying, strict=True)
        return self.f([next(new) if varies else array for array, varies in pairs])


@dataclass(frozen=True)
class Canary:
    """A deliberate offence that one family of hooks must report."""

    hooks: str  # completes "the hooks on ...", as in "hand-written rules"
    trip: Callable[[], object]
    fired: Callable[[Recorder], bool]


class Backend(ABC):
    """A framework on one device. Cotangents use torch's convention for complex numbers.

    What a backend cannot do raises `Unsupported`.
    """

    name: BackendName
    device: Device
    xp: Any  # the Array API namespace
    accelerator: Any  # what `xp.asarray(..., device=)` takes; under "cpu", the host
    mutable: bool = True  # whether arrays can be written to, and have a memory layout
    has_views: bool = False  # whether `put` heeds a view's offset and conjugation

    # Arrays

    @abstractmethod
    def is_array(self, value: object) -> bool:
        """Whether this is one of the framework's arrays, traced or not, on any device."""

    def open(self, value: object) -> Node | None:
        """One level of a container that only this framework knows, such as a module."""
        return None

    def declare_struct(self, cls: type, static: Collection[str]) -> None:
        """Let the framework's own transformations take a dataclass that a case has described."""
        return

    @abstractmethod
    def describe(self, array: Array) -> ArrayInfo:
        """Where and what an array is, without reading it."""

    def layout_of(self, array: Array) -> Layout:
        """The named layout nearest to the array's own."""
        return "contiguous"

    def view_of(self, array: Array) -> View:
        return PLAIN_VIEW

    def is_frozen(self, array: Array) -> bool:
        """Whether this is a parameter that its owner has taken out of training."""
        return False

    def oddity(self, array: Array) -> str | None:
        """What keeps `put` from making the like of this array, as in "x is sparse"."""
        return None

    @abstractmethod
    def put(self, leaf: Leaf) -> Array:
        """A fresh array that shares no memory with the leaf, in its dtype, place and layout."""

    @abstractmethod
    def fetch(self, array: Array) -> HostArray:
        """A NumPy copy, in the array's dtype; bfloat16 comes as float32."""

    def peek(self, array: Array) -> HostArray | None:
        """As `fetch`, for any array that a pass may hold: None if it cannot be read."""
        return self.fetch(array)

    @abstractmethod
    def move(self, array: Array, place: Place) -> Array:
        """A differentiable copy across, which is no `transfer` event in either pass."""

    @abstractmethod
    def device_of(self, array: Array) -> Any:
        """What `device=` takes to make an array beside this one, also under tracing."""

    # Differentiation. These nest in one another.

    @abstractmethod
    def vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        """Run `f`; its pullback may be called once. An output that is not inexact takes None.

        A cotangent reaches the rules as the very array that was given, and `f` sees the memory of
        the primals, so that layouts and writes show.
        """

    def repeatable_vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        """As `vjp`, but the pullback may be called many times, each on what the last one left."""
        return self.vjp(f, primals)

    def undifferentiated(self, varying: Arrays, *, inference: bool) -> AbstractContextManager[None]:
        """Around a plain call of f, where `varying` are the arrays that it is checked by.

        With `inference` f may tell that no gradient will be taken; otherwise it should not.
        """
        return nullcontext()

    def connection(self, output: Array) -> Connection:
        """Of an inexact output of `vjp`, as far as the framework can tell."""
        return "connected"

    @abstractmethod
    def jvp(self, f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
        """The outputs and their tangents, as the framework gives them."""

    @abstractmethod
    def custom_vjp(self, forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
        """`forward(inputs)`, differentiated by `backward`, which gets zeros for unused outputs."""

    @abstractmethod
    def vmap(self, f: FlatFunction) -> FlatFunction:
        """`f` over a new leading axis of every argument."""

    @abstractmethod
    def compile(self, f: FlatFunction) -> FlatFunction:
        """`f` through the framework's compiler, with every optimisation on."""

    def stage(self, f: FlatFunction) -> FlatFunction:
        """A function that behaves as `f` does, but may be cheaper to evaluate and differentiate."""
        return f

    @abstractmethod
    def count_operations(self, f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
        """The operations of a forward and a backward pass by the user's line, loop turns too."""

    # Surroundings

    @abstractmethod
    def evaluating(self, seed: int, *, wide: bool) -> AbstractContextManager[None]:
        """Seed the framework, and undo that and any change to its settings afterwards.

        `wide` says that 64-bit arrays are in play.
        """

    @abstractmethod
    def hooks(self) -> AbstractContextManager[None]:
        """While entered, every thread reports its events and rules to `hooking.recorder`."""

    def canaries(self) -> Iterable[Canary]:
        """Return a canary for each family of hooks that this device uses, "cpu" included.

        Each is tripped once per process, inside `hooks()` unless the device is "cpu". It must work
        whatever mode the user's code has put the framework in, and leave no trace.
        """
        return ()

    @abstractmethod
    def synchronize(self, arrays: Cotangents = ()) -> None:
        """Wait for the work that is queued, so that it is not counted in a later pass."""

    def responsible(self) -> tuple[Site | None, Phase | None]:
        """The user's line that what runs now is down to, and the pass if the framework can tell."""
        return user_site(), None

    def operations_run(self) -> int | None:
        """A running count of operations on a simulated device, in any thread; None if not kept."""
        return None

    def forget_traces(self) -> None:
        """Drop what was compiled from the user's code, which has changed since."""
        return

    def release_memory(self) -> None:
        """Hand cached device memory back, for the other workers that share the GPU."""
        return

    @abstractmethod
    def classify(self, error: BaseException) -> Literal["device", "host_read"] | None:
        """Whether the framework raised this to refuse mixed devices, or to refuse a read."""

    def needs_differentiation(self, error: BaseException) -> bool:
        """Whether f raised this only because its arguments were not being differentiated."""
        return False
