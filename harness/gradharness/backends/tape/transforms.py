"""Differentiating a function of a flat list of arrays. These nest in one another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction, FlatRule, Pullback
from gradharness.backends.tape import rules
from gradharness.backends.tape.graph import Edge, Node, propagate
from gradharness.backends.tape.interop import shared_namespaces
from gradharness.backends.tape.namespace import adopting, adoption, xp
from gradharness.backends.tape.primitives import attach, saved
from gradharness.backends.tape.tracer import (
    NotDifferentiable,
    State,
    Tracer,
    constant,
    has_edge,
    is_inexact,
    plain,
)
from gradharness.core.errors import Unsupported
from gradharness.hooking.recorder import quiet


def vjp(f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
    rules.load()
    nested = _is_tracing(primals)
    leaves = [_leaf(primal) for primal in primals]
    inputs = [
        Tracer(plain(primal), Edge(leaf)) if is_inexact(primal) else primal
        for primal, leaf in zip(primals, leaves, strict=True)
    ]
    before = [_state(x) for x in inputs]
    with _tracing():
        outputs = [_state(output) for output in f(inputs)]
    overwritten = [
        _write_back(primal, x)
        for primal, x, state in zip(primals, inputs, before, strict=True)
        if isinstance(x, Tracer) and x.state is not state
    ]

    def pullback(cotangents: Cotangents) -> Cotangents:
        for memory, original in filter(None, overwritten):
            memory[...] = original
        traced = _is_tracing(cotangents)
        seeds = [
            (output.edge, g)
            for output, g in zip(outputs, cotangents, strict=True)
            if output.edge and g is not None
        ]
        with _tracing() if traced else nullcontext():
            gradients = propagate(seeds, leaves, traced)
        return gradients if traced else plain(gradients)

    return [Tracer(*out) if nested and out.edge else out.value for out in outputs], pullback


def jvp(f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
    """A pullback is linear, so its own pullback is the derivative itself."""
    outputs, pullback = vjp(f, primals)

    def transposed(cotangents: Arrays) -> Arrays:
        try:
            gradients = pullback([g if is_inexact(g) else None for g in cotangents])
        except Exception as error:  # such as a kernel that refuses a traced cotangent
            raise Unsupported(f"forward mode differentiates the backward pass: {error}") from error
        return _or_zeros(gradients, primals)

    _, push = vjp(transposed, [xp.zeros_like(plain(output)) for output in outputs])
    return outputs, push(tangents)


def custom_vjp(forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
    """Both functions get plain arrays, unless the backward pass is itself being traced."""
    if not _is_tracing(inputs):
        return forward(inputs)
    states = [_state(x) for x in inputs]
    values = [state.value if state.edge else saved(state.value) for state in states]
    with adoption(None):
        returned = forward([state.value for state in states])
    if has_edge(returned):
        raise NotDifferentiable(
            "a custom_vjp function uses a traced array that is not among its arguments, so its "
            "rule cannot give that array a gradient: pass it as an argument"
        )
    outputs = tuple(plain(returned))
    edges = {i: state.edge for i, state in enumerate(states) if state.edge}
    if not edges:
        return list(constant(outputs))

    def pull(cotangents: list[Any], _: list[bool], traced: Node | None) -> list[Any]:
        arguments = [
            Tracer(value, edges[i]) if traced and i in edges else value
            for i, value in enumerate(values)
        ]
        # Fresh tracers, so that a rule that writes to its cotangent leaves other paths' alone.
        given = [Tracer(*g.state) if isinstance(g, Tracer) else g for g in cotangents]
        gradients = backward(_or_zeros(given, outputs), arguments)
        return [gradients[i] if traced else plain(gradients[i]) for i in edges]

    return list(attach(Node(list(edges.values()), pull, len(outputs)), outputs))


@contextmanager
def _tracing() -> Iterator[None]:
    with adoption(constant), shared_namespaces:
        yield


def _is_tracing(arrays: Cotangents) -> bool:
    return adopting.get() is not None or any(isinstance(array, Tracer) for array in arrays)


def _state(array: Any) -> State:
    return array.state if isinstance(array, Tracer) else State(array, None)


def _leaf(primal: Any) -> Node:
    """Where a pullback stops. To an enclosing trace it is the identity."""
    edge = _state(primal).edge
    return Node([edge] if edge else [], lambda cotangents, *_: cotangents)


def _write_back(primal: Any, final: Tracer) -> tuple[Any, Any] | None:
    """Let the caller see a write to an input. The backward pass needs the old contents back."""
    if isinstance(primal, Tracer):
        primal.become(final)
        return None
    if isinstance(primal, np.generic):
        return None
    with quiet():
        original = primal.copy()
        primal[...] = final.state.value
    return primal, original


def _or_zeros(arrays: Cotangents, models: Sequence[Any]) -> list[Any]:
    pairs = zip(arrays, models, strict=True)
    return [xp.zeros_like(plain(model)) if array is None else array for array, model in pairs]
