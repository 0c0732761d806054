"""`vjp`, `jvp` and `custom_vjp` on the tape, for flat lists of arrays. They can be nested."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction, FlatRule, Pullback
from gradharness.backends.tape import rules
from gradharness.backends.tape.graph import Edge, Node, backpropagate
from gradharness.backends.tape.interop import shared_namespaces
from gradharness.backends.tape.namespace import new_array_wrapper, wrapping_new_arrays, xp
from gradharness.backends.tape.primitives import as_tracers, snapshot
from gradharness.backends.tape.tracer import (
    NotDifferentiable,
    State,
    Tracer,
    constant,
    has_edge,
    is_inexact,
    or_zeros,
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
        roots = [
            (output.edge, g)
            for output, g in zip(outputs, cotangents, strict=True)
            if output.edge and g is not None
        ]
        with _tracing() if traced else nullcontext():
            gradients = backpropagate(roots, leaves, traced)
        return gradients if traced else plain(gradients)

    return [Tracer(*out) if nested and out.edge else out.value for out in outputs], pullback


def jvp(f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
    """Compute forward mode as the pullback of the pullback, which is linear in its cotangents."""
    outputs, pullback = vjp(f, primals)

    def transposed(cotangents: Arrays) -> Arrays:
        try:
            gradients = pullback([g if is_inexact(g) else None for g in cotangents])
        except Exception as error:  # such as a kernel that refuses a traced cotangent
            raise Unsupported(f"forward mode differentiates the backward pass: {error}") from error
        return or_zeros(gradients, primals)

    _, push = vjp(transposed, [xp.zeros_like(plain(output)) for output in outputs])
    return outputs, push(tangents)


def custom_vjp(forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
    """Add one node with a hand-written rule. It gets plain arrays unless it is being traced."""
    if not _is_tracing(inputs):
        return forward(inputs)
    states = [_state(x) for x in inputs]
    values = [state.value if state.edge else snapshot(state.value) for state in states]
    with wrapping_new_arrays(None):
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

    def node_backward(cotangents: list[Any], _: list[bool], traced: Node | None) -> list[Any]:
        arguments = [
            Tracer(value, edges[i]) if traced and i in edges else value
            for i, value in enumerate(values)
        ]
        # Fresh tracers, so that a write to a cotangent does not reach its other consumers.
        given = [Tracer(*g.state) if isinstance(g, Tracer) else g for g in cotangents]
        gradients = backward(or_zeros(given, outputs), arguments)
        return [gradients[i] if traced else plain(gradients[i]) for i in edges]

    return list(as_tracers(Node(list(edges.values()), node_backward, len(outputs)), outputs))


@contextmanager
def _tracing() -> Iterator[None]:
    with wrapping_new_arrays(constant), shared_namespaces:
        yield


def _is_tracing(arrays: Cotangents) -> bool:
    return new_array_wrapper.get() is not None or any(isinstance(array, Tracer) for array in arrays)


def _state(array: Any) -> State:
    return array.state if isinstance(array, Tracer) else State(array, None)


def _leaf(primal: Any) -> Node:
    """Return an input's node, where the pullback stops. To an outer trace it is the identity."""
    edge = _state(primal).edge
    return Node([edge] if edge else [], lambda cotangents, *_: cotangents)


def _write_back(primal: Any, final: Tracer) -> tuple[Any, Any] | None:
    """Apply f's write to the caller's input. Return the array and its old contents, to restore."""
    if isinstance(primal, Tracer):
        primal.assign(final)
        return None
    if isinstance(primal, np.generic):
        return None
    with quiet():
        original = primal.copy()
        primal[...] = final.state.value
    return primal, original
