"""Finding the random numbers that a function draws."""

from collections.abc import Callable
from typing import Any

import torch

from gradharness.backends.inspection import Draws
from gradharness.backends.protocol import Arrays
from gradharness.backends.torch import _private
from gradharness.backends.torch.hooks.rules import nodes_behind

_IMPLICIT_SAMPLERS = {
    "StandardGammaBackward0": "Gamma.rsample",
    "_DirichletBackward": "Dirichlet.rsample",
}


class _Drawing(_private.TorchDispatchMode):  # type: ignore[misc]
    """Notes an operator that advances a generator. Attention may, but does only with dropout."""

    drew = False

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        generators = [*given, torch.default_generator, *torch.cuda.default_generators]
        before = [generator.get_state() for generator in generators]
        result = op(*args, **kwargs)
        pairs = zip(before, generators, strict=True)
        self.drew |= not all(torch.equal(state, g.get_state()) for state, g in pairs)
        return result


def draws_in(run: Callable[[], Arrays]) -> Draws:
    with _Drawing() as drawing:
        outputs = run()
    names = (node.name() for node in nodes_behind([output.grad_fn for output in outputs]))
    return Draws(drawing.drew, next(filter(None, map(_IMPLICIT_SAMPLERS.get, names)), None))
