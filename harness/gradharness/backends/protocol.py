"""The interface that each backend implements. Everything here works on flat lists of arrays."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, TypeAlias, TypeVar, cast

import numpy as np

from gradharness.backends.inspection import Inspector
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import PLAIN_VIEW, Leaf, View
from gradharness.core.names import BackendName, Device, Layout, Phase, Place
from gradharness.core.results import ArrayInfo
from gradharness.core.source_lines import Site, user_site
from gradharness.core.trees import Array, Node
from gradharness.hooking.recorder import Recorder

T = TypeVar("T")
Arrays: TypeAlias = Sequence[Array]
Cotangents: TypeAlias = Sequence[Array | None]  # None stands for zero
FlatFunction: TypeAlias = Callable[[Arrays], Arrays]
Pullback: TypeAlias = Callable[[Cotangents], Cotangents]
FlatRule: TypeAlias = Callable[[Arrays, Arrays], Cotangents]  # (cotangents, inputs)
# Whether gradients flow from an output. "waived": no, and the user's code declared that on purpose.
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
    """A self-test for one family of hooks: an action, and whether the hooks reacted to it."""

    hooks: str  # completes "the hooks on ...", as in "hand-written rules"
    trip: Callable[[], object]
    fired: Callable[[Recorder], bool]


class Backend(ABC):
    """A framework on one device. Cotangents use torch's convention for complex numbers.

    A method that the framework cannot implement raises `Unsupported`.
    """

    name: BackendName
    device: Device
    xp: Any  # the Array API namespace
    accelerator: Any  # what `xp.asarray(..., device=)` takes; under "cpu", the host
    mutable: bool = True  # whether arrays can be written to, and have a memory layout
    has_views: bool = False  # whether `put` reproduces a view's offset and conjugation
    inspected_as: str | None = None  # the package with its `inspection`, if that is not its own

    @cached_property
    def inspector(self) -> Inspector:
        """The means to look inside a function, which are imported when a check first needs them."""
        package = import_module(f"gradharness.backends.{self.inspected_as or self.name}.inspection")
        return cast(Inspector, package.create(self))

    # Arrays

    @abstractmethod
    def is_array(self, value: object) -> bool:
        """Whether this is one of the framework's arrays, traced or not, on any device."""

    def open(self, value: object) -> Node | None:
        """Return the children of a container that only this framework knows, such as a module."""
        return None

    def declare_struct(self, cls: type, static: Collection[str]) -> None:
        """Register a case's dataclass with the framework, so that its transformations accept it."""
        return

    @abstractmethod
    def describe(self, array: Array) -> ArrayInfo:
        """Return an array's shape, dtype and device, without reading its values."""

    def layout_of(self, array: Array) -> Layout:
        """Return the named layout nearest to the array's strides."""
        return "contiguous"

    def view_of(self, array: Array) -> View:
        return PLAIN_VIEW

    def sharding_of(self, array: Array) -> Hashable:
        """Return how the array is spread over a mesh of devices, in terms that `put` takes."""
        return None

    def is_frozen(self, array: Array) -> bool:
        """Whether this is a parameter that has been excluded from training."""
        return False

    def unsupported_reason(self, array: Array) -> str | None:
        """Return why `put` cannot reproduce this array, to complete "x is ...", or None."""
        return None

    @abstractmethod
    def put(self, leaf: Leaf) -> Array:
        """Return a new array with a copy of the leaf's values, in its dtype, place and layout."""

    @abstractmethod
    def fetch(self, array: Array) -> HostArray:
        """Return a NumPy copy in the array's dtype; bfloat16 comes as float32."""

    def fetch_beside(self, array: Array, other: HostArray) -> HostArray:
        """Like `fetch`, but the copy may stay on the device if `other` is a `DeviceArray`."""
        return self.fetch(array)

    def with_leaves_at_hand(self, work: Callable[[Sequence[Leaf]], T], leaves: Sequence[Leaf]) -> T:
        """Return `work` of the leaves, whose values may be moved to the device meanwhile."""
        return work(leaves)

    def peek(self, array: Array) -> HostArray | None:
        """Like `fetch`, for any array met during a pass. Return None if it cannot be read."""
        return self.fetch(array)

    @abstractmethod
    def move(self, array: Array, place: Place) -> Array:
        """Copy to the host or device, differentiably, with no `transfer` event in either pass."""

    @abstractmethod
    def device_of(self, array: Array) -> Any:
        """Return the `device=` argument for this array's device, also under tracing."""

    # Differentiation. These can be nested.

    @abstractmethod
    def vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        """Return `f`'s outputs and a single-use pullback, which takes None for an integer output.

        Neither primals nor cotangents are copied on their way to `f` and its rules, so that their
        layouts reach that code and its writes can be detected.
        """

    def repeatable_vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        """Like `vjp`, but the pullback may be called many times, on the same saved state."""
        return self.vjp(f, primals)

    def undifferentiated(self, varying: Arrays, *, inference: bool) -> AbstractContextManager[None]:
        """Return the context for calling f without differentiating it with respect to `varying`.

        With `inference`, f can detect that no gradient will be taken; otherwise it should not.
        """
        return nullcontext()

    def connection(self, output: Array) -> Connection:
        """Return whether gradients flow from an inexact output of `vjp`, if the framework knows."""
        return "connected"

    @abstractmethod
    def jvp(self, f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
        """Return the outputs and their tangents, as the framework gives them."""

    @abstractmethod
    def custom_vjp(self, forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
        """Call `forward(inputs)` with the rule `backward`, which gets zeros for unused outputs."""

    @abstractmethod
    def vmap(self, f: FlatFunction) -> FlatFunction:
        """Return `f` mapped over a new leading axis of every argument."""

    @abstractmethod
    def compile(self, f: FlatFunction) -> FlatFunction:
        """Return `f` compiled by the framework, with every optimisation on."""

    def stage(self, f: FlatFunction) -> FlatFunction:
        """Return an equivalent of `f` that may be cheaper to evaluate and differentiate."""
        return f

    @abstractmethod
    def count_operations(self, f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
        """Count the operations of both passes by the user's line, once per loop iteration."""

    def run_in_outline(self, f: FlatFunction, leaves: Sequence[Leaf]) -> None:
        """Run both passes for the kernels that they launch, with no values in any large array."""
        raise Unsupported(f"{self.name} cannot run without values")

    # Settings, hooks and errors

    @abstractmethod
    def evaluating(self, seed: int, *, wide: bool) -> AbstractContextManager[None]:
        """Seed the framework inside the block, and restore its random state and settings after.

        `wide` says that the block uses 64-bit arrays.
        """

    def raising_on_overflow(self) -> AbstractContextManager[object]:
        """Raise `FloatingPointError` inside if an operation makes an infinity of numbers."""
        return np.errstate(over="raise", divide="raise")

    def on_mesh(self, leaves: Sequence[Leaf]) -> AbstractContextManager[None]:
        """Return the context in which to `put` and use leaves that have a `sharding`."""
        return nullcontext()

    @abstractmethod
    def hooks(self) -> AbstractContextManager[None]:
        """Install the hooks, through which every thread reports to `hooking.recorder`."""

    def filling_new_memory(self) -> AbstractContextManager[object]:
        """Return the context in which `empty` and its kin do as `hooking.allocations` asks."""
        return nullcontext()

    def default_mode(self) -> AbstractContextManager[None]:
        """Leave any mode of the user's, such as a trace, that would keep a hook from firing."""
        return nullcontext()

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
        """Return the user's line that caused the running code, and its pass if that is known."""
        return user_site(), None

    def operations_run(self) -> int | None:
        """Return how many operations a simulated device has run in all threads, or None."""
        return None

    def forget_traces(self) -> None:
        """Clear cached traces and compiled programs, because the user's code has changed."""
        return

    def release_memory(self) -> None:
        """Free cached device memory, for the other workers that share the GPU."""
        return

    @abstractmethod
    def classify(self, error: BaseException) -> Literal["device", "host_read"] | None:
        """Return the check that an error belongs to: mixed devices, a refused read, or neither."""

    def needs_differentiation(self, error: BaseException) -> bool:
        """Whether f raised this only because its arguments were not being differentiated."""
        return False
