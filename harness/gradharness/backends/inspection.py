"""Looking inside f: its casts, the places where it stops a gradient, and the parts that it calls.

The guarded run uses none of this, so it may change how the framework runs f.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from traceback import walk_stack
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from gradharness.core.dtypes import is_inexact
from gradharness.core.names import Place
from gradharness.core.source_lines import Site, positional_names, user_site
from gradharness.core.trees import Array, flatten
from gradharness.hooking.rule_calls import RuleCall, handling_rules
from gradharness.hooking.widening import widening

if TYPE_CHECKING:
    from gradharness.backends.protocol import Arrays, Backend, FlatFunction

# Takes copies of some arrays, and for each whether a gradient flows to it.
Keep: TypeAlias = Callable[[Sequence[Array], Sequence[bool]], None]


@dataclass(frozen=True)
class Stop:
    """A line at which a value leaves the graph."""

    operation: str
    site: Site | None
    documented: bool = False  # The framework says that it does not differentiate this.


@dataclass(frozen=True)
class Part:
    """A call that f made, with copies of its arguments."""

    kind: Literal["rule", "module", "operation"]
    name: str
    f: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    varying: Sequence[Array]  # those of its arrays that a gradient flows to
    site: Site | None  # of the call
    place: str | None = None  # the path of the innermost module that was running, in the outermost
    arguments: Sequence[str] = ()  # the names of the first of `args`


@dataclass(frozen=True)
class Draws:
    """What f draws that finite differences cannot follow."""

    own_seed: bool = False  # whatever our seed, yet other numbers in another dtype or place
    # A sampler that is differentiated through its distribution, and not through its code.
    implicit: str | None = None


class Inspector:
    """One backend's means to look inside a function. By default there is nothing to find."""

    widens_only_traced = False  # whether casts are intercepted only under differentiation

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend

    # Casts

    def widening(self) -> AbstractContextManager[object]:
        """Install the hooks that send narrow dtypes to `hooking.widening`."""
        return nullcontext()

    def narrow_dtypes(self, f: "FlatFunction", primals: "Arrays") -> Collection[str]:
        """Return the dtypes under 64 bits that f's forward pass uses, given 64-bit arguments."""
        with widening() as replaced, self.widening():
            self.backend.vjp(f, primals)
        return replaced

    # Stopped gradients

    def stops(self, f: "FlatFunction", primals: "Arrays") -> Sequence[Stop]:
        return []

    def holding(
        self, f: "FlatFunction", origin: "Arrays", varying: Sequence[bool], stops: Collection[Stop]
    ) -> "FlatFunction":
        """Return f with whatever passes these stops held at the value that it has at `origin`."""
        return f

    # Random numbers

    def draws(self, f: "FlatFunction", primals: "Arrays") -> Draws:
        return Draws()

    # Parts

    def rule_calls(self, f: "FlatFunction", primals: "Arrays") -> list[Part]:
        """Run both passes, and return each differentiated call that has a hand-written rule."""
        parts: list[Part] = []

        def record(call: RuleCall) -> Any:
            names = positional_names(call.without_rule)
            args, kwargs = self.recorded(call.name, call.f, names, call.args, call.kwargs, parts)
            return call.with_rule(*args, **kwargs)

        with handling_rules(record), self.recording_native_rules(parts):
            self.both_passes(f, primals)
        return parts

    def steps(self, f: "FlatFunction", primals: "Arrays") -> list[Part]:
        """Return the differentiated modules and built-in operations that f itself calls."""
        return []

    @contextmanager
    def without_rules(self) -> Iterator[None]:
        """Have the framework differentiate the forward code in place of each hand-written rule."""
        with handling_rules(lambda call: call.without_rule(*call.args, **call.kwargs)):
            yield

    def recording_native_rules(self, parts: list[Part]) -> AbstractContextManager[object]:
        """Install the hooks on the framework's own kinds of rule."""
        return nullcontext()

    def both_passes(self, f: "FlatFunction", primals: "Arrays") -> "Arrays":
        backend = self.backend
        outputs, pullback = backend.vjp(f, primals)
        inexact = (is_inexact(backend.describe(y).dtype) for y in outputs)
        pairs = zip(outputs, inexact, strict=True)
        return pullback([backend.xp.ones_like(y) if used else None for y, used in pairs])

    def recorded(
        self,
        name: str,
        f: Callable[..., Any],
        names: Sequence[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parts: list[Part],
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Add a rule's call to `parts`, once it has values. Return the arguments to go on with."""
        flat, site, place = flatten((args, kwargs), self.backend), user_site(), self.place()

        def keep(arrays: Sequence[Array], flags: Sequence[bool]) -> None:
            if varying := [array for array, flag in zip(arrays, flags, strict=True) if flag]:
                args, kwargs = flat.rebuild(arrays)
                parts.append(Part("rule", name, f, args, kwargs, varying, site, place, names))

        tapped: tuple[Sequence[Any], Mapping[str, Any]] = flat.rebuild(self.tap(flat.arrays, keep))
        return tapped

    def tap(self, arrays: "Arrays", keep: Keep) -> "Arrays":
        """Give these arrays' values to `keep`, now or when they have any. Return the arrays."""
        return arrays

    def place_of(self, recorded: Array) -> Place:
        """Return where a part's argument was."""
        return "host" if self.backend.describe(recorded).device == "cpu" else "device"

    def place(self) -> str | None:
        """Return which module is running, as in "layers.1.mlp (LlamaMLP)"."""
        owners = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
        if not (modules := [owner for owner in owners if self.is_module(owner)]):
            return None
        path, kind = self.path_to(modules[0], modules[-1]), type(modules[0]).__name__
        return f"{path} ({kind})" if path else kind

    def is_module(self, value: object) -> bool:
        return False

    def path_to(self, module: Any, root: Any) -> str | None:
        return None
