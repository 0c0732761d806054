"""The computation graph, and backpropagation through it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradharness.backends.tape.operations import Operation

_serials = itertools.count()

# Returns the parents' cotangents. It gets a cotangent or None for each output, a flag for each
# parent that needs one, and its own node if the backward pass is being traced. It must not keep
# that node, since the reference cycle would hold on to device memory.
Backward: TypeAlias = Callable[[list[Any], list[bool], "Node | None"], Sequence[Any]]


class Node:
    __slots__ = ("backward", "outputs", "parents", "serial")

    def __init__(self, parents: Sequence["Edge"], backward: Backward, outputs: int = 1) -> None:
        self.parents, self.backward, self.outputs = parents, backward, outputs
        self.serial = next(_serials)


class Edge(NamedTuple):
    node: Node
    output: int = 0


def backpropagate(
    roots: Iterable[tuple[Edge, Any]], leaves: Sequence[Node], traced: bool
) -> list[Any]:
    """Return each leaf's cotangent, or None, given the cotangents of the roots."""
    arrived: dict[Node, list[Any]] = {}

    def deliver(edge: Edge, cotangent: Any) -> None:
        slots = arrived.setdefault(edge.node, [None] * edge.node.outputs)
        earlier = slots[edge.output]
        if earlier is not None:
            with Operation("adding cotangents", counted=False):
                cotangent = earlier + cotangent
        slots[edge.output] = cotangent

    for edge, cotangent in roots:
        deliver(edge, cotangent)
    steps = _between(leaves, arrived)
    reached = {*steps, *leaves}
    for node in reversed(steps):
        if node in arrived:
            wanted = [parent.node in reached for parent in node.parents]
            returned = node.backward(arrived.pop(node), wanted, node if traced else None)
            for parent, wants, cotangent in zip(node.parents, wanted, returned, strict=True):
                if wants and cotangent is not None:
                    deliver(parent, cotangent)
    return [arrived.get(leaf, [None])[0] for leaf in leaves]


def _between(leaves: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    """Return the nodes on a path from a leaf to a root, oldest first."""
    newest_leaf = max((leaf.serial for leaf in leaves), default=float("inf"))
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node.serial > newest_leaf and node not in found:
            found.add(node)
            pending.extend(parent.node for parent in node.parents)
    reached, steps = set(leaves), []
    for node in sorted(found, key=lambda node: node.serial):
        if any(parent.node in reached for parent in node.parents):
            reached.add(node)
            steps.append(node)
    return steps
