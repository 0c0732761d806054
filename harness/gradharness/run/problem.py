"""The input of the checks: a function, a point, a reference and the options."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar, cast

from gradharness.backends.protocol import Arrays, Backend, FlatFunction
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import CheckName, GuardName, OptInName
from gradharness.core.ranks import Ranks
from gradharness.core.source_lines import Site
from gradharness.core.trees import Flat, flatten
from gradharness.hooking.widening import is_widened
from gradharness.oracle.thresholds import Tolerance

T = TypeVar("T")


@dataclass(eq=False)
class Function:
    """The user's code on one backend, as a function from leaves to a flat list of arrays."""

    backend: Backend
    call: Callable[[Arrays], Any]  # builds the arguments around one array for each leaf
    site: Site | None = None  # blamed when no other line is
    output_paths: list[str] = field(default_factory=list)  # known after the first call
    source: "Function | None" = None  # the one that this stands in for, and whose outputs it gives
    _facts: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __call__(self, arrays: Arrays) -> Arrays:
        returned = self.call(arrays)
        outputs = flatten(returned, self.backend, "output")
        if not outputs.arrays:
            raise TypeError(
                f"f must return a {self.backend.name} array or a container of them, "
                f"and returned a {type(returned).__name__} that holds none"
            )
        if _is_lazy(returned, outputs, arrays):
            raise Unsupported(
                f"f returns a {type(returned).__name__} that holds its own module or inputs, as a "
                "result does that is yet to be computed: return the arrays that it stands for"
            )
        self.output_paths = outputs.paths
        return outputs.arrays

    @property
    def staged(self) -> FlatFunction:
        return self.remembered(("staged", is_widened()), lambda: self.backend.stage(self))

    def remembered(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return something about the code that is found once, and serves for every input."""
        if key not in self._facts:
            self._facts[key] = find()
        return cast(T, self._facts[key])


def _is_lazy(returned: Any, outputs: Flat, inputs: Arrays) -> bool:
    """Return whether f's result only stores its inputs, which would check the identity."""
    if any(module.children for module in outputs.modules):
        return True
    if outputs.paths == ["output"] or isinstance(returned, tuple | list | dict):
        return False
    return {id(array) for array in outputs.arrays} <= {id(array) for array in inputs}


@dataclass(frozen=True)
class Expectation:
    """The values that the user states, with gradients for a cotangent of ones."""

    value: Mapping[str, HostArray] = field(default_factory=dict)  # by path: "output", "output[1]"
    grad: Mapping[str, HostArray] = field(default_factory=dict)  # by the leaf's path


@dataclass(frozen=True)
class Policy:
    """Which checks to run, and how."""

    checks: frozenset[OptInName] = frozenset()
    skip: Mapping[CheckName, str] = field(default_factory=dict)  # with the reason
    allow: Mapping[GuardName, float] = field(default_factory=dict)  # infinity for "any"
    tolerance: Tolerance = field(default_factory=Tolerance)
    expect: Expectation = Expectation()
    seed: int = 0
    stop_gradients: float = 0  # how many lines may stop a gradient on purpose
    writes: frozenset[str] = frozenset()  # the inputs that f may write to, or "cotangent"
    added_loss: bool = False  # the last output is a loss whose cotangent the rules take to be 1
    names_culprit: bool = True  # after a finding, check the parts of f alone
    quick: bool = False  # make as few further runs as possible
    one_cotangent: bool = False  # try only the random cotangent
    excuse_singular_points: bool = False  # a kink, a pole or an empty input is no fault
    loose_tolerance: bool = False  # allow measured rounding beyond `tolerance`, and a 16-bit bias
    prefer_staged: bool = False  # avoid eager runs, in which JAX compiles each operation anew

    @property
    def forward_only(self) -> bool:
        """Whether forward mode alone is to be checked, so that no backward pass runs."""
        return "forward_mode" in self.checks and "gradient" in self.skip

    def for_fuzzing(self) -> Self:
        """Return the policy for one of many inputs that the user did not choose."""
        return replace(
            self,
            quick=True,
            names_culprit=False,
            excuse_singular_points=True,
            loose_tolerance=True,
            prefer_staged=True,
        )


@dataclass(frozen=True)
class Problem:
    subject: Function
    reference: Function  # takes the same leaves in float64; it may be the subject itself
    leaves: Sequence[Leaf]
    policy: Policy = Policy()
    # The dims that the code must not loop over, with the sizes that each may take.
    dims: Mapping[str, range] = field(default_factory=dict)
    resized: Callable[[str, int], "Problem"] | None = None  # with one dim at another size
    # If `reference` is only what the gradient must be the derivative of: that for the value.
    value_reference: Function | None = None
    ranks: Ranks | None = None  # those that the user stated, if the subject runs on several
    on_ranks: Callable[[Ranks], "Problem"] | None = None  # the same problem on other ranks
    # The dims that state a `max`, from the example's size up, and the problem at any such sizes.
    extents: Mapping[str, range] = field(default_factory=dict)
    outlined: Callable[[Mapping[str, int]], "Problem"] | None = None  # Large leaves are zeros.

    def without_culprit_search(self) -> Self:
        return replace(self, policy=replace(self.policy, names_culprit=False))
