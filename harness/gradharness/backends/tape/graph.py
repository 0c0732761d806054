"""The record of what was computed from what, and the walk back through it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradharness.backends.tape.operations import Operation

_serials = itertools.count()

# Takes a cotangent or None for each output, which parents want one, and the node itself if this
# step is to be traced too. A pull that kept its own node would keep device memory in a cycle.
Pull: TypeAlias = Callable[[list[Any], list[bool], "Node | None"], Sequence[Any]]


class Node:
    __slots__ = ("outputs", "parents", "pull", "serial")

    def __init__(self, parents: Sequence["Edge"], pull: Pull, outputs: int = 1) -> None:
        self.parents, self.pull, self.outputs = parents, pull, outputs
        self.serial = next(_serials)


class Edge(NamedTuple):
    node: Node
    output: int = 0


def propagate(seeds: Iterable[tuple[Edge, Any]], leaves: Sequence[Node], traced: bool) -> list[Any]:
    """The cotangent that reaches each leaf from the seeds, or None."""
    arrived: dict[Node, list[Any]] = {}

    def deliver(edge: Edge, cotangent: Any) -> None:
        slots = arrived.setdefault(edge.node, [None] * edge.node.outputs)
        earlier = slots[edge.output]
        if earlier is not None:
            with Operation("adding cotangents", counted=False):
                cotangent = earlier + cotangent
        slots[edge.output] = cotangent

    for edge, cotangent in seeds:
        deliver(edge, cotangent)
    steps = _between(leaves, arrived)
    live = {*steps, *leaves}
    for node in reversed(steps):
        if node in arrived:
            wanted = [parent.node in live for parent in node.parents]
            returned = node.pull(arrived.pop(node), wanted, node if traced else None)
            for parent, wants, cotangent in zip(node.parents, wanted, returned, strict=True):
                if wants and cotangent is not None:
                    deliver(parent, cotangent)
    return [arrived.get(leaf, [None])[0] for leaf in leaves]


def _between(leaves: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    """The nodes on a path from a leaf to a root, oldest first."""
    newest_leaf = max((leaf.serial for leaf in leaves), default=float("inf"))
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node.serial > newest_leaf and node not in found:
            found.add(node)
            pending.extend(parent.node for parent in node.parents)
    live, steps = set(leaves), []
    for node in sorted(found, key=lambda node: node.serial):
        if any(parent.node in live for parent in node.parents):
            live.add(node)
            steps.append(node)
    return steps
