"""Tensor-parallel layers in torch, by hand. `calls` says how often each collective is made."""

from collections import defaultdict

import torch
import torch.distributed as dist


def summed(x, times=1, op=dist.ReduceOp.SUM):
    x = x.clone(memory_format=torch.contiguous_format)
    for _ in range(times):
        dist.all_reduce(x, op)
    return x


def gathered(x, times=1):
    for _ in range(times):
        parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        x = torch.cat(parts)
    return x


def scattered(x, times=1):
    parts = [part.contiguous() for part in summed(x, times - 1).chunk(dist.get_world_size())]
    own = parts[dist.get_rank()].clone()
    if times:
        dist.reduce_scatter(own, parts)
    return own


class Conjugate(torch.autograd.Function):
    """One function in the forward pass, and another on the cotangent."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.rule = backward
        return forward(x)

    @staticmethod
    def backward(ctx, g):
        return ctx.rule(g), None, None


def enter(x, times=1):
    return Conjugate.apply(x, torch.clone, lambda g: summed(g, times))


def leave(y, times=1):
    return Conjugate.apply(y, lambda y: summed(y, times), torch.clone)


def column(calls):
    return lambda x, w: (enter(x, calls["dx"]) @ w).tanh()


def row(calls):
    return lambda x, w, b: (leave(x @ w, calls["y"]) + b).tanh()


def sequence(calls):
    def f(x, scale, up, down):
        h = x * enter(scale, calls["dscale"])
        h = Conjugate.apply(
            h, lambda h: gathered(h, calls["x"]), lambda g: scattered(g, calls["dx"])
        )
        y = (h @ up).tanh() @ down
        return Conjugate.apply(
            y, lambda y: scattered(y, calls["y"]), lambda g: gathered(g, calls["dy"])
        )

    return f


def cross_entropy(calls):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target):
            top = summed(logits.amax(1, keepdim=True), calls["max"], dist.ReduceOp.MAX)
            size, shifted = logits.shape[1], logits - top
            own = torch.arange(size, device=logits.device) + dist.get_rank() * size
            hot = (own == target[:, None]).to(logits.dtype)
            total = summed(shifted.exp().sum(1), calls["total"])
            ctx.save_for_backward(shifted.exp() / total[:, None] - hot)
            return total.log() - summed((shifted * hot).sum(1), calls["picked"])

        @staticmethod
        def backward(ctx, g):
            return ctx.saved_tensors[0] * g[:, None], None

    return lambda logits, target: Loss.apply(logits, target)


# The shape of each argument (None for class labels), the placements, and the collectives.
LAYERS = {
    column: ([(3, 5), (5, 8)], {"w": "shard(1)", "output": "shard(1)"}, ["dx"]),
    row: ([(3, 8), (8, 5), (5,)], {"x": "shard(1)", "w": "shard(0)"}, ["y"]),
    sequence: (
        [(4, 3), (3,), (3, 8), (8, 3)],
        {"x": "shard(0)", "up": "shard(1)", "down": "shard(0)", "output": "shard(0)"},
        ["dscale", "x", "dx", "y", "dy"],
    ),
    cross_entropy: ([(3, 8), None], {"logits": "shard(1)"}, ["max", "total", "picked"]),
}


def example(layer, **calls):
    shapes, placements, _ = LAYERS[layer]
    rng = torch.Generator().manual_seed(0)
    args = [torch.randn(s, generator=rng) / 2 if s else torch.tensor([0, 7, 4]) for s in shapes]
    return layer(defaultdict(lambda: 1, calls)), args, placements
