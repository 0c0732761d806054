"""Tensor-parallel layers in JAX, with collectives by hand. `calls` says how often each is made."""

from collections import defaultdict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax


def _times(count, collective):
    def repeated(x):
        for _ in range(count):
            x = collective(x)
        return x

    return repeated


def _mapped(local, in_specs, out_specs):
    return jax.shard_map(local, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _sum(x):
    return lax.psum(x, "tp")


def _by_hand(forward, backward, in_specs, out_spec):
    """Both passes as their own `shard_map`, so that JAX adds no collective to either."""
    function = jax.custom_vjp(_mapped(forward, in_specs, out_spec))
    function.defvjp(
        lambda *xs: (function(*xs), xs),
        lambda xs, g: _mapped(backward, (*in_specs, out_spec), in_specs)(*xs, g),
    )
    return function


def column(calls):
    def backward(x, w, g):
        return _times(calls["dx"], _sum)(g @ w.T), x.T @ g

    layer = _by_hand(jnp.matmul, backward, (P(), P(None, "tp")), P(None, "tp"))
    return lambda x, w: jnp.tanh(layer(x, w))


def row(calls):
    def forward(x, w):
        return _times(calls["y"], _sum)(x @ w)

    layer = _by_hand(forward, lambda x, w, g: (g @ w.T, x.T @ g), (P(None, "tp"), P("tp")), P())
    return lambda x, w: jnp.tanh(layer(x, w))


def row_by_autodiff(calls):
    def local(x, w):
        return jnp.tanh(_times(calls["y"], _sum)(x @ w))

    return lambda x, w: jax.shard_map(local, in_specs=(P(None, "tp"), P("tp")), out_specs=P())(x, w)


def sequence(calls):
    """A scale on each rank's own tokens, then a gather of them and a column-parallel product."""
    gather = partial(lax.all_gather, axis_name="tp", tiled=True)

    def scatter(g):
        if not calls["dx"]:
            size = len(g) // lax.axis_size("tp")
            return lax.dynamic_slice_in_dim(g, lax.axis_index("tp") * size, size)
        return lax.psum_scatter(_times(calls["dx"] - 1, _sum)(g), "tp", tiled=True)

    def forward(x, scale, w):
        return _times(calls["x"], gather)(x * scale) @ w

    def backward(x, scale, w, g):
        dh = scatter(g @ w.T)
        return dh * scale, _times(calls["dscale"], _sum)((dh * x).sum(0)), gather(x * scale).T @ g

    layer = _by_hand(forward, backward, (P("tp"), P(), P(None, "tp")), P(None, "tp"))
    return lambda x, scale, w: layer(x, scale, w)


def cross_entropy(calls):
    def parts(logits, target):
        top = logits.max(1, keepdims=True)
        shifted = logits - (lax.pmax(top, "tp") if calls["max"] else top)
        own = jnp.arange(logits.shape[1]) + lax.axis_index("tp") * logits.shape[1]
        hot = own == target[:, None]
        return shifted, hot, _times(calls["total"], _sum)(jnp.exp(shifted).sum(1))

    def forward(logits, target):
        shifted, hot, total = parts(logits, target)
        return jnp.log(total) - _times(calls["picked"], _sum)((shifted * hot).sum(1))

    def backward(logits, target, g):
        shifted, hot, total = parts(logits, target)
        return (jnp.exp(shifted) / total[:, None] - hot) * g[:, None]

    specs = P(None, "tp"), P()
    loss = jax.custom_vjp(_mapped(forward, specs, P()))
    loss.defvjp(
        lambda *xs: (loss(*xs), xs),
        lambda xs, g: (_mapped(backward, (*specs, P()), specs[0])(*xs, g), None),
    )
    return lambda logits, target: loss(logits, target)


# The shape of each argument (None for class labels), the placements, and the collectives.
LAYERS = {
    column: ([(3, 5), (5, 8)], {"w": "shard(1)"}, ["dx"]),
    row: ([(3, 8), (8, 5)], {"x": "shard(1)", "w": "shard(0)"}, ["y"]),
    row_by_autodiff: ([(3, 8), (8, 5)], {"x": "shard(1)", "w": "shard(0)"}, ["y"]),
    sequence: ([(4, 3), (3,), (3, 8)], {"x": "shard(0)", "w": "shard(1)"}, ["x", "dx", "dscale"]),
    cross_entropy: ([(3, 8), None], {"logits": "shard(1)"}, ["max", "total", "picked"]),
}


def example(layer, **calls):
    shapes, placements, _ = LAYERS[layer]
    rng = np.random.default_rng(0)
    args = [jnp.asarray(rng.normal(size=s) / 2 if s else [0, 7, 4]) for s in shapes]
    return layer(defaultdict(lambda: 1, calls)), args, placements
