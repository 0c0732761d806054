"""Looking inside a torch function, mostly through torch function modes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from gradharness.backends.inspection import Draws, Inspector, Keep, Part, Stop
from gradharness.backends.protocol import Arrays, Backend, FlatFunction
from gradharness.backends.torch.hooks.rules import argument_names, name_of_rule
from gradharness.backends.torch.inspection import functions, steps, stops
from gradharness.backends.torch.inspection.draws import draws_in
from gradharness.backends.torch.inspection.widening import Widening


def create(backend: Backend) -> Inspector:
    return _TorchInspector(backend)


class _TorchInspector(Inspector):
    def widening(self) -> AbstractContextManager[object]:
        return Widening()

    def stops(self, f: FlatFunction, primals: Arrays) -> Sequence[Stop]:
        return stops.stops_in(lambda: self.backend.vjp(f, primals))

    def holding(
        self, f: FlatFunction, origin: Arrays, varying: Sequence[bool], held: Collection[Stop]
    ) -> FlatFunction:
        return stops.holding(f, origin, varying, held)

    def draws(self, f: FlatFunction, primals: Arrays) -> Draws:
        return draws_in(lambda: self.backend.vjp(f, primals)[0])

    def steps(self, f: FlatFunction, primals: Arrays) -> list[Part]:
        return steps.steps_in(lambda: self.backend.vjp(f, primals), self.backend)

    def recording_native_rules(self, parts: list[Part]) -> AbstractContextManager[object]:
        def record(call: functions.ForwardCall) -> Any:
            if name := name_of_rule(call.function):
                names = argument_names(call.function)
                self.recorded(name, call.function.apply, names, call.args, {}, parts)
            return call.run(*call.args)

        return functions.intercepted(record)

    @contextmanager
    def without_rules(self) -> Iterator[None]:
        with super().without_rules(), functions.differentiated_by_autograd():
            yield

    def tap(self, arrays: Arrays, keep: Keep) -> Arrays:
        keep([array.detach().clone() for array in arrays], [a.requires_grad for a in arrays])
        return arrays

    def is_module(self, value: object) -> bool:
        return isinstance(value, torch.nn.Module)

    def path_to(self, module: Any, root: Any) -> str | None:
        return steps.path_to(module, root)
