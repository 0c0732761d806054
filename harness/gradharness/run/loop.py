"""A training loop: several passes over the same modules and the same parameters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, cast

import numpy as np

from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.backends.training import Mode, Parameters, Trains
from gradharness.core.leaves import Leaf
from gradharness.core.trees import Node, reusing_modules
from gradharness.hooking.recorder import quiet
from gradharness.oracle.comparison import identical
from gradharness.oracle.rounding import Values
from gradharness.run.observe import blaming, evaluating, fetch, seeded, values
from gradharness.run.problem import Function


class Loop:
    """Every forward pass draws the same random numbers, so only state can tell steps apart."""

    def __init__(
        self, f: Function, leaves: Sequence[Leaf], arrays: Arrays, trained: Parameters, seed: int
    ) -> None:
        self._f, self._leaves, self._arrays, self._trained = f, leaves, arrays, trained
        self._backend, self._seed = cast(Trains, f.backend), seed
        self._rewind = self._backend.saved_random_state()
        self._modules: dict[Node, Any] = {}

    def evaluate(self, mode: Mode) -> None:
        with self._backend.evaluation(mode):
            self._forward(self._f)

    def outputs(self) -> Values:
        """Run a forward pass that no backward pass follows."""
        return self._fetched(self._forward(self._f))

    def step(self, cotangents: Mapping[str, Leaf], f: FlatFunction | None = None) -> Values:
        """Run both passes, which adds to the gradients. Return the outputs."""
        outputs = self._fetched(results := self._forward(f or self._f))
        given = (cotangents.get(path) for path in self._f.output_paths)
        with reusing_modules(self._modules), blaming("backward"):  # A checkpoint runs f again.
            self._trained.backpropagate(results, [g and self._f.backend.put(g) for g in given])
        return outputs

    def update(self, leaves: Sequence[Leaf]) -> None:
        """Give the parameters the values of these leaves in place, and clear their gradients."""
        with blaming("forward"):
            self._trained.update([self._f.backend.put(leaf) for leaf in leaves if leaf.grad])
        self._trained.clear_gradients()

    def gradients(self) -> Values:
        pairs = zip((x for x in self._leaves if x.grad), self._trained.gradients(), strict=True)
        fetch = self._f.backend.fetch_beside
        with blaming("backward"):
            return {
                x.path: np.zeros_like(x.value) if g is None else fetch(g, x.value) for x, g in pairs
            }

    def has_changed_buffers(self) -> bool:
        pairs = zip(self._leaves, self._arrays, strict=True)
        fetch = self._f.backend.fetch_beside
        now = {leaf.path: fetch(array, leaf.value) for leaf, array in pairs if leaf.state}
        return not identical(now, values([leaf for leaf in self._leaves if leaf.state]))

    def _forward(self, f: FlatFunction) -> Arrays:
        self._rewind()
        with reusing_modules(self._modules), seeded(self._seed), blaming("forward"):
            return f(self._arrays)

    def _fetched(self, results: Arrays) -> Values:
        pairs = zip(self._f.output_paths, results, strict=True)
        with blaming("forward"):
            return values([fetch(self._f.backend, path, array) for path, array in pairs])


@contextmanager
def training_loop(f: Function, leaves: Sequence[Leaf], seed: int) -> Iterator[Loop]:
    with quiet(), evaluating(f.backend, leaves, seed) as arrays:
        parameters = list(compress(arrays, (leaf.grad for leaf in leaves)))
        with cast(Trains, f.backend).training(parameters) as trained:
            yield Loop(f, leaves, arrays, trained, seed)
