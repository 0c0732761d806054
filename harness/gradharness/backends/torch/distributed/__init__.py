"""torch as an `Engine`. f runs once for each rank, and the ranks together are one function.

That function takes and returns whole tensors, so every check applies to it unchanged.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from gradharness.backends.distributed import (
    Call,
    Parts,
    RankLog,
    RanksDisagree,
    current_log,
    logging_ranks,
    ndims_of,
)
from gradharness.backends.protocol import Arrays, Backend, Cotangents, FlatFunction
from gradharness.backends.torch import _private as torch_private
from gradharness.backends.torch.arrays import fetch
from gradharness.backends.torch.module_copy import trainable
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.ranks import GRADIENT, REPLICATE, Placements, Ranks
from gradharness.core.trees import Array, Flat, flatten, reusing_modules

if not torch.distributed.is_available():
    raise Unsupported("this build of torch has no torch.distributed")

from gradharness.backends.torch.distributed import _private, dtensors
from gradharness.backends.torch.distributed.groups import world_of
from gradharness.backends.torch.distributed.parts import divided, own_copy, whole_of
from gradharness.backends.torch.distributed.threads import each_rank, unseen


def placed(backend: Backend, leaves: Sequence[Leaf], ranks: Ranks) -> Sequence[Leaf]:
    for name in (name for name in ranks.placements if name.endswith(GRADIENT)):
        path = name.removesuffix(GRADIENT)
        for own, stated in zip(ranks.of(path), ranks.placements[name], strict=True):
            if own != stated and "shard" in (own.kind, stated.kind):
                raise ValueError(f"{name} cannot be {stated}: it has the shape of {path}, {own}")
    return leaves


def on_ranks(backend: Backend, call: Call, leaves: Sequence[Leaf], ranks: Ranks) -> Call:
    def together(arrays: Arrays) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It would take one rank's number for a constant.
            torch.compiler.disable(_refuse_transform)()
        if torch_private.transforms_are_active() or torch_private.forward_ad_level() >= 0:
            _refuse_transform()
        return _Evaluation(backend, leaves, ranks, arrays).forward(call)

    return together


def _refuse_transform() -> NoReturn:
    raise Unsupported("on ranks, torch runs only plain forward and backward passes")


def on_one_device(call: Call) -> Call:
    return call


def logged(
    both_passes: Callable[[Arrays], tuple[Arrays, Arrays]],
    forward: FlatFunction,
    leaves: Sequence[Leaf],
    output_paths: Sequence[str],
    arrays: Arrays,
) -> RankLog:
    with logging_ranks() as log:
        both_passes(arrays)
    return log


class _Evaluation:
    """One call of f on every rank, and the backward passes through it."""

    def __init__(
        self, backend: Backend, leaves: Sequence[Leaf], ranks: Ranks, wholes: Arrays
    ) -> None:
        self._backend, self._leaves, self._ranks, self._wholes = backend, leaves, ranks, wholes
        self._sizes, self._world = list(ranks.mesh.values()), world_of(ranks.count)
        self._stand_ins = [dtensors.StandIns() for _ in range(ranks.count)]
        with unseen():
            # These lists are by leaf or by output, and then by rank.
            self._given = [
                divided(whole.data, self._sizes, ranks.of(leaf.path))
                for leaf, whole in zip(leaves, wholes, strict=True)
            ]
            self._inputs = [
                [own_copy(part, whole).requires_grad_(whole.requires_grad) for part in parts]
                for parts, whole in zip(self._given, wholes, strict=True)
            ]
        self._outputs: dict[str, Sequence[Array]] = {}
        self._gathered: set[str] = set()  # the outputs that were DTensors

    def forward(self, call: Call) -> Any:
        def job(rank: int) -> tuple[Flat, Arrays, Arrays]:
            inputs, stand_ins = [parts[rank] for parts in self._inputs], self._stand_ins[rank]
            varying = [x for x, leaf in zip(inputs, self._leaves, strict=True) if leaf.grad]
            with reusing_modules(stand_ins), stand_ins.noting(), trainable(varying):
                returned = flatten(call(inputs), self._backend, "output")
            outputs = list(map(dtensors.gathered, returned.arrays))
            return returned, outputs, list(map(dtensors.plain, outputs))

        with dtensors.watching_for_stand_ins():
            returned, outputs, values = zip(*self._world.run(job), strict=True)
        first, log = returned[0], current_log()
        self._verify_outputs(returned)
        self._outputs = dict(zip(first.paths, zip(*outputs, strict=True), strict=True))
        pairs = zip(first.paths, first.arrays, strict=True)
        self._gathered = {path for path, y in pairs if dtensors.is_dtensor(y)}
        with unseen():
            wholes = [
                self._joined(path, parts, self._placed(path), log.outputs if log else None)
                for path, parts in zip(first.paths, zip(*values, strict=True), strict=True)
            ]
            self._pass_on_writes()
        connected = [any(y.requires_grad for y in parts) for parts in self._outputs.values()]
        return first.rebuild(_Ranks.apply(self, wholes, connected, *self._wholes) if wholes else [])

    def _verify_outputs(self, returned: Sequence[Flat]) -> None:
        if any(flat.paths != returned[0].paths for flat in returned):
            said = {
                i: f"returns {', '.join(f.paths) or 'no tensor'}" for i, f in enumerate(returned)
            }
            raise RanksDisagree(f"the ranks return different things\n{each_rank(said)}")
        self._ranks.verify_outputs(ndims_of(returned[0]))

    def _placed(self, output: str, *, cotangent: bool = False) -> Placements:
        if output in self._gathered:
            return (REPLICATE,) * len(self._sizes)
        return self._ranks.of_gradient(output) if cotangent else self._ranks.of(output)

    def backward(self, cotangents: Cotangents) -> Cotangents:
        if torch.is_grad_enabled():
            _refuse_transform()
        seeds, retain = [], _private.keeps_graph()
        with unseen():
            for (path, outputs), g in zip(self._outputs.items(), cotangents, strict=True):
                if g is not None:
                    parts = divided(g, self._sizes, self._placed(path, cotangent=True), outputs)
                    pairs = zip(outputs, parts, strict=True)
                    seeds.append([(y, own_copy(part, g).to(y.device)) for y, part in pairs])

        def job(rank: int) -> Cotangents:
            # As training does it, since DDP and FSDP act when a gradient is accumulated.
            if used := [pair[rank] for pair in seeds if pair[rank][0].requires_grad]:
                ys, gs = zip(*used, strict=True)
                torch_private.run_backward(ys, gs, retain, False, (), True, accumulate_grad=True)
            self._world.traffic.finish(rank)
            return [self._gradient(rank, at) for at in range(len(self._leaves))]

        by_rank, log = self._world.run(job), current_log()
        gradients: list[Array | None] = []
        with unseen():
            for at, (leaf, inputs) in enumerate(zip(self._leaves, self._inputs, strict=True)):
                found = [own[at] for own in by_rank]
                parts = [
                    torch.zeros_like(x) if g is None else g
                    for x, g in zip(inputs, found, strict=True)
                ]
                placements, logged = (
                    self._ranks.of_gradient(leaf.path),
                    log.gradients if log else None,
                )
                exists = any(g is not None for g in found)
                gradients.append(
                    self._joined(leaf.path, parts, placements, logged) if exists else None
                )
            self._pass_on_writes()
        return gradients

    def _gradient(self, rank: int, at: int) -> Array | None:
        """Take the gradient out of one rank's argument, and out of what stands in for it."""
        if not self._wholes[at].requires_grad:
            return None
        total = None
        with unseen():
            for leaf in self._stand_ins[rank].of(self._leaves[at].path, self._inputs[at][rank]):
                if leaf.grad is not None:
                    gradient, leaf.grad = dtensors.plain(dtensors.gathered(leaf.grad)), None
                    gradient = gradient.to_dense()
                    total = gradient if total is None else total + gradient
        return total

    def _joined(
        self, path: str, parts: Arrays, placements: Placements, log: dict[str, Parts] | None
    ) -> Array:
        whole = whole_of(path, parts, self._sizes, placements)
        if log is not None:
            log[path] = Parts(self._ranks.mesh, placements, dict(enumerate(map(fetch, parts))))
        return whole

    def _pass_on_writes(self) -> None:
        """Change each whole input in which a rank changed its part, for `mutation` to see."""
        if not any(whole.requires_grad for whole in self._wholes):
            return
        for leaf, whole, before, after in zip(
            self._leaves, self._wholes, self._given, self._inputs, strict=True
        ):
            pairs = zip(before, after, strict=True)
            changed = [
                (old, new.data)
                for old, new in pairs
                if old.shape == new.shape
                and not np.array_equal(fetch(old), fetch(new), equal_nan=True)
            ]
            is_partial = any(p.kind == "partial" for p in self._ranks.of(leaf.path))
            for old, new in changed if 0 not in whole.stride() else ():
                if is_partial:  # The part is no view of it.
                    whole.data.add_((new - old).abs().max())
                old.copy_(new)


class _Ranks(torch.autograd.Function):  # type: ignore[misc]
    """Ties the whole outputs to the whole inputs, through the ranks' own backward passes."""

    @staticmethod
    def forward(
        ctx: Any, evaluation: _Evaluation, outputs: Arrays, connected: list[bool], *_: Array
    ) -> tuple[Array, ...]:
        ctx.evaluation = evaluation
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, c in zip(outputs, connected, strict=True) if not c))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Cotangents:
        return None, None, None, *ctx.evaluation.backward(cotangents)
