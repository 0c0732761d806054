"""JAX's `Inspector`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import jax

from gradharness.backends.inspection import Draws, Inspector, Keep, Part, Stop
from gradharness.backends.jax.devices import pair_for
from gradharness.backends.jax.inspection import parts, stops, widening
from gradharness.backends.jax.jaxprs import walk
from gradharness.backends.jax.staging.tracing import faithful_trace
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.core.names import Place
from gradharness.core.source_lines import is_users
from gradharness.core.trees import Array


class JaxInspector(Inspector):
    def widening(self) -> AbstractContextManager[object]:
        return widening.hooks_installed()

    def narrow_dtypes(self, f: FlatFunction, primals: Arrays) -> Collection[str]:
        if (jaxpr := self._trace(f, primals)) is not None:
            return widening.narrow_dtypes(jaxpr)
        with parts.traced_afresh():
            return super().narrow_dtypes(f, primals)

    def stops(self, f: FlatFunction, primals: Arrays) -> Sequence[Stop]:
        return stops.stops_in(f, primals)

    def holding(
        self, f: FlatFunction, origin: Arrays, varying: Sequence[bool], held: Collection[Stop]
    ) -> FlatFunction:
        return stops.holding(f, origin, varying, held)

    def draws(self, f: FlatFunction, primals: Arrays) -> Draws:
        steps = []
        with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            steps = list(walk(jax.make_jaxpr(lambda arrays: list(f(arrays)))(list(primals))))
        widths = [step.equation.params["bit_width"] for step in steps if step.name == "random_bits"]
        has_gamma = any(step.name == "random_gamma" for step in steps)
        return Draws(min(widths, default=32) < 32, "jax.random.gamma" if has_gamma else None)

    def steps(self, f: FlatFunction, primals: Arrays) -> list[Part]:
        jaxpr = self._trace(f, primals)
        return [] if jaxpr is None else parts.operations(jaxpr, primals)

    def recording_native_rules(self, _: list[Part]) -> AbstractContextManager[object]:
        return parts.rules_intercepted()

    @contextmanager
    def without_rules(self) -> Iterator[None]:
        with super().without_rules(), parts.rules_intercepted():
            yield

    def both_passes(self, f: FlatFunction, primals: Arrays) -> Arrays:
        def run(arrays: Arrays) -> Arrays:
            return Inspector.both_passes(self, f, arrays)

        try:
            with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                return list(jax.jit(run)(list(primals)))  # One program compiles sooner than many.
            return run(primals)
        finally:
            jax.effects_barrier()

    def tap(self, arrays: Arrays, keep: Keep) -> Arrays:
        return parts.tap(arrays, keep)

    def place_of(self, recorded: Array) -> Place:
        return "device"  # A callback gets every array on the host.

    def is_module(self, value: object) -> bool:
        ours = not is_users(type(value).__module__)
        return callable(value) and not ours and not jax.tree_util.all_leaves([value])

    def path_to(self, module: Any, root: Any) -> str | None:
        nodes = jax.tree.leaves_with_path(root, is_leaf=lambda node: node is module)
        paths = (path for path, node in nodes if node is module)
        return str(jax.tree_util.keystr(next(paths, ()), simple=True, separator="."))

    def _trace(self, f: FlatFunction, primals: Arrays) -> Any:
        pair = pair_for(self.backend.device)
        traced = faithful_trace(pair, lambda arrays: list(f(arrays)), list(primals))
        return None if traced is None else traced.jaxpr
