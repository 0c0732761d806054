"""Stock operators of torch and JAX, and faults to plant behind them.

Each takes a matrix of shape (6, 6), drawn from a normal distribution at some scale.
"""

import numpy as np

from gradharness import custom_vjp

SHAPE = (6, 6)
SCALES = (1e-3, 1.0, 30.0)

_ELEMENTWISE = "sin cos tan tanh exp expm1 sinh cosh arctan arcsinh abs square reciprocal sinc"


def torch_operators():
    import torch
    from torch.nn import functional as nn

    def spd(x):
        return x @ x.mT + (x * x).mean() * torch.eye(6, dtype=x.dtype)

    activations = (
        "relu gelu silu elu selu softplus softsign mish hardtanh hardswish leaky_relu logsigmoid "
        "sigmoid tanhshrink glu normalize"
    )
    return {
        **{name: getattr(torch, name) for name in f"{_ELEMENTWISE} erf erfc std var prod".split()},
        **{name: getattr(nn, name) for name in activations.split()},
        "log": lambda x: x.abs().log(),
        "log1p": lambda x: x.abs().log1p(),
        "rsqrt": lambda x: x.abs().rsqrt(),
        "lgamma": lambda x: x.abs().lgamma(),
        "atan2": lambda x: torch.atan2(x, x.mT + x[:1]),
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "logsumexp": lambda x: x.logsumexp(-1),
        "logcumsumexp": lambda x: x.logcumsumexp(-1),
        "cumsum": lambda x: x.cumsum(0),
        "cumprod": lambda x: x.cumprod(0),
        "amax": lambda x: x.amax(0),
        "median": lambda x: x.median(),
        "sort": lambda x: x.sort().values,
        "norm": torch.linalg.vector_norm,
        "matmul": lambda x: x @ x,
        "inv": torch.linalg.inv,
        "det": torch.linalg.det,
        "slogdet": lambda x: torch.linalg.slogdet(x)[1],
        "cholesky": lambda x: torch.linalg.cholesky(spd(x)),
        "eigvalsh": lambda x: torch.linalg.eigvalsh(x + x.mT),
        "svdvals": torch.linalg.svdvals,
        "qr": lambda x: torch.linalg.qr(x)[1],
        "fft": lambda x: torch.fft.fft(x).abs(),
        "layer_norm": lambda x: nn.layer_norm(x, (6,)),
        "rms_norm": lambda x: nn.rms_norm(x, (6,)),
        "batch_norm": lambda x: nn.batch_norm(x, None, None, training=True),
        "conv1d": lambda x: nn.conv1d(x[None, :3], x[None, 3:, :3]),
        "max_pool": lambda x: nn.max_pool2d(x[None], 2),
        "interpolate": lambda x: nn.interpolate(x[None, None], scale_factor=1.5, mode="bicubic"),
        "attention": lambda x: nn.scaled_dot_product_attention(x[None], x.mT[None], x[None]),
        "cross_entropy": lambda x: nn.cross_entropy(x, torch.arange(6)),
        "huber": lambda x: nn.huber_loss(x[:3], x[3:]),
        "cosine": lambda x: nn.cosine_similarity(x[:3], x[3:]),
    }


def jax_operators():
    import jax
    import jax.numpy as jnp
    from jax import nn
    from jax.scipy import special

    def spd(x):
        return x @ x.mT + (x * x).mean() * jnp.eye(6, dtype=x.dtype)

    activations = (
        "relu gelu silu elu selu softplus soft_sign mish hard_tanh hard_swish leaky_relu "
        "log_sigmoid sigmoid glu softmax log_softmax standardize logsumexp"
    )
    reductions = "std var prod cumsum median sort max"
    return {
        **{name: getattr(jnp, name) for name in f"{_ELEMENTWISE} {reductions}".split()},
        **{name: getattr(nn, name) for name in activations.split()},
        **{name: getattr(jnp.linalg, name) for name in ["inv", "det", "norm", "svdvals"]},
        "erf": special.erf,
        "log": lambda x: jnp.log(abs(x)),
        "rsqrt": lambda x: jax.lax.rsqrt(abs(x)),
        "gammaln": lambda x: special.gammaln(abs(x)),
        "cumprod": lambda x: jnp.cumprod(x, 0),
        "matmul": lambda x: x @ x,
        "cholesky": lambda x: jnp.linalg.cholesky(spd(x)),
        "eigvalsh": lambda x: jnp.linalg.eigvalsh(x + x.mT),
        "qr": lambda x: jnp.linalg.qr(x)[1],
        "fft": lambda x: abs(jnp.fft.fft(x)),
        "convolve": lambda x: jnp.convolve(x[:3].ravel(), x[3:].ravel()),
    }


def planted(xp, operator, factors):
    """`operator`, with its gradient multiplied by `factors`, element by element."""

    @custom_vjp
    def identity(x):
        return x * 1

    identity.backward(lambda g, x: g * xp.asarray(factors, dtype=g.dtype))
    return lambda x: operator(identity(xp.asarray(x) if isinstance(x, np.ndarray) else x))


def faults(gradient, rng):
    """0.1% in all elements, and 1% in a random one of those within 10^6 of the largest.

    A smaller one is as good as zero, which no factor makes wrong.
    """
    size = np.abs(np.nan_to_num(gradient, posinf=0, neginf=0))
    one = np.ones(SHAPE)
    one.flat[rng.choice(np.flatnonzero(size >= 1e-6 * size.max()))] = 1.01
    return {"scale": np.full(SHAPE, 1.001), "element": one}
