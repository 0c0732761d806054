"""Recurrent layers: CUDA's fused cells, and what cuDNN refuses to differentiate."""

import functools
from typing import Any, NoReturn

import torch

from gradharness.backends.torch import _private
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function


def _biased(gates: Array, bias: Array | None) -> Array:
    return gates if bias is None else gates + bias


def _lstm(x: Array, h: Array, cx: Array, xb: Any = None, hb: Any = None) -> tuple[Array, ...]:
    i, f, c, o = (_biased(x, xb) + _biased(h, hb)).chunk(4, 1)
    i, f, c, o = gates = i.sigmoid(), f.sigmoid(), c.tanh(), o.sigmoid()
    cy = f * cx + i * c
    return o * cy.tanh(), cy, torch.cat(gates, 1)


def _lstm_backward(
    gh: Array | None, gc: Array | None, cx: Array, cy: Array, gates: Array, has_bias: bool
) -> tuple[Array | None, ...]:
    if gh is None and gc is None:
        return None, None, None
    i, f, c, o = gates.chunk(4, 1)
    gh, squashed = torch.zeros_like(cy) if gh is None else gh, cy.tanh()
    gc = _biased(gh * o * (1 - squashed**2), gc)
    parts = gc * c * i * (1 - i), gc * cx * f * (1 - f), gc * i * (1 - c**2)
    g = torch.cat([*parts, gh * squashed * o * (1 - o)], 1)
    return g, gc * f, g.sum(0) if has_bias else None


def _gru(x: Array, h: Array, hx: Array, xb: Any = None, hb: Any = None) -> tuple[Array, ...]:
    (xr, xz, xn), (hr, hz, hn) = _biased(x, xb).chunk(3, 1), _biased(h, hb).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hn], 1)


def _gru_backward(g: Array, saved: Array, has_bias: bool) -> tuple[Array | None, ...]:
    r, z, n, hx, hn = saved.chunk(5, 1)
    gz, gn = g * (hx - n) * z * (1 - z), g * (1 - z) * (1 - n**2)
    gr = gn * hn * r * (1 - r)
    gx, gh = torch.cat([gr, gz, gn], 1), torch.cat([gr, gz, gn * r], 1)
    return gx, gh, g * z, *((gx.sum(0), gh.sum(0)) if has_bias else (None, None))


class _AsCudnn(torch.autograd.Function):  # type: ignore[misc]
    """The identity on a layer's inputs, whose derivatives fail where cuDNN's do."""

    @staticmethod
    def forward(ctx: Any, refusal: str | None, *tensors: Array) -> tuple[Array, ...]:
        ctx.refusal = refusal
        copies = tuple(x.clone() for x in tensors)
        needed = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(x for x, n in zip(copies, needed, strict=True) if not n))
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> tuple[Array | None, ...]:
        if ctx.refusal:
            raise RuntimeError(ctx.refusal)
        return None, *_AsCudnn.apply(_NO_SECOND_DERIVATIVE, *gradients)

    @staticmethod
    def jvp(ctx: Any, *_: Array) -> NoReturn:
        raise NotImplementedError("Trying to use forward AD with _cudnn_rnn")


_NO_SECOND_DERIVATIVE = "Double backwards is not supported for CuDNN RNNs"
_ONLY_IN_TRAINING = "cudnn RNN backward can only be called in training mode"


def _layer(train_position: int, kernel: Function, /, *args: Any) -> Any:
    if not torch.backends.cudnn.enabled or _private.transforms_are_active():
        return kernel(*args)
    values, tree = _private.tree_flatten(args)
    inexact = [i for i, x in enumerate(values) if torch.is_tensor(x) and x.is_floating_point()]
    refusal = None if args[train_position] else _ONLY_IN_TRAINING
    for i, x in zip(inexact, _AsCudnn.apply(refusal, *(values[i] for i in inexact)), strict=True):
        values[i] = x
    return kernel(*_private.tree_unflatten(values, tree))


KERNELS: dict[str, Function] = {
    "_thnn_fused_lstm_cell": _lstm,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
    "_thnn_fused_gru_cell": _gru,
    "_thnn_fused_gru_cell_backward": _gru_backward,
}
LAYERS: dict[str, Function] = {
    f"{name}.{overload}": functools.partial(_layer, train_position)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for overload, train_position in (("input", 6), ("data", 7))
}
