"""What the runner is given: a function, a point, a reference and the rules to judge by."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradharness.backends.protocol import Arrays, Backend, FlatFunction
from gradharness.core.dtypes import HostArray
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import CheckName, GuardName, OptInName
from gradharness.core.source_lines import Site
from gradharness.core.trees import Flat, flatten
from gradharness.oracle.thresholds import Tolerance


@dataclass(eq=False)
class Function:
    """The user's code on one backend, as a function from leaves to a flat list of arrays."""

    backend: Backend
    call: Callable[[Arrays], Any]  # builds the arguments around one array for each leaf
    site: Site | None = None  # blamed when no other line is
    output_paths: list[str] = field(default_factory=list)  # known after the first call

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

    @functools.cached_property
    def staged(self) -> FlatFunction:
        return self.backend.stage(self)


def _is_lazy(returned: Any, outputs: Flat, inputs: Arrays) -> bool:
    """Checking what such an object stores would check the identity function."""
    if any(module.children for module in outputs.modules):
        return True
    if outputs.paths == ["output"] or isinstance(returned, tuple | list | dict):
        return False
    return {id(array) for array in outputs.arrays} <= {id(array) for array in inputs}


@dataclass(frozen=True)
class Expectation:
    """Literal truth, for a cotangent of ones."""

    value: Mapping[str, HostArray] = field(default_factory=dict)  # by path: "output", "output[1]"
    grad: Mapping[str, HostArray] = field(default_factory=dict)  # by the leaf's path


@dataclass(frozen=True)
class Policy:
    checks: frozenset[OptInName] = frozenset()
    skip: Mapping[CheckName, str] = field(default_factory=dict)  # with the reason
    allow: Mapping[GuardName, float] = field(default_factory=dict)  # infinity for "any"
    tolerance: Tolerance = field(default_factory=Tolerance)
    expect: Expectation = Expectation()
    seed: int = 0
    # A fuzzed draw: a point where f is not smooth or not finite is passed over, the guarded run
    # may be staged, and the checks spend as few evaluations as they can.
    drawn: bool = False


@dataclass(frozen=True)
class Problem:
    subject: Function
    reference: Function  # takes the same leaves, widened; it may be the subject itself
    leaves: Sequence[Leaf]
    policy: Policy = Policy()
    # The dims that the code must not loop over, with the sizes that each may take.
    dims: Mapping[str, range] = field(default_factory=dict)
    resized: Callable[[str, int], "Problem"] | None = None  # with one dim at another size
