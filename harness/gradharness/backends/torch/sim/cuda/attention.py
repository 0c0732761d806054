"""Fused attention. One kernel stands for CUDA's several, so that torch's own limits on them hold.

They have no second derivative and no forward mode, and `sdpa_kernel` can rule them all out.
"""

from typing import Any

import torch
from torch.backends import cuda as settings
from torch.nn.attention import SDPBackend

from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function

_HALF = (torch.float16, torch.bfloat16)


def _choose(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    dense = all(x.ndim == 4 and x.numel() and x.stride(-1) == 1 for x in (q, k, v))
    if dense and q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1]:
        half, sizes = q.dtype in _HALF, {q.shape[-1], v.shape[-1]}
        aligned = not any(size * q.element_size() % 16 for size in sizes)
        same_heads = q.shape[1] == k.shape[1]
        grouped = same_heads or (enable_gqa and q.shape[1] % k.shape[1] == 0)
        plain_mask = mask is None or mask.stride(-1) == 1
        flash = half and grouped and mask is None and len(sizes) == 1 and max(sizes) <= 256
        flash &= not is_causal or q.shape[2] == k.shape[2]
        efficient = (half or q.dtype == torch.float32) and same_heads and aligned and plain_mask
        cudnn = half and grouped and aligned and plain_mask and max(sizes) <= 256
        cudnn &= mask is None or not mask.requires_grad
        if (
            (flash and settings.flash_sdp_enabled())
            or (efficient and settings.mem_efficient_sdp_enabled())
            or (cudnn and settings.cudnn_sdp_enabled())
        ):
            return int(SDPBackend.EFFICIENT_ATTENTION)
    if not settings.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return int(SDPBackend.MATH)


def _forward(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    _: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Array, ...]:
    seed = torch.randint(2**62, (), device=q.device) if dropout else q.new_zeros((), dtype=int)
    scores = _scores(q, k, bias, is_causal, scale)
    weights = _probabilities(scores) * _kept(scores, dropout, seed)
    output = weights @ _for_each_head(v, q)
    # CUDA's kernels write the heads side by side, so that `view` on the result often raises.
    output = output.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return output, scores.logsumexp(-1), seed, torch.zeros_like(seed)


def _backward(
    g: Array,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    output: Array,
    logsumexp: Array,
    seed: Array,
    offset: Array,
    dropout: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Array | None, ...]:
    def per_group(gradient: Array) -> Array:
        return gradient.unflatten(1, (k.shape[1], -1)).sum(2).to(q.dtype)

    scores, g = _scores(q, k, bias, is_causal, scale), g.float()
    p, kept = _probabilities(scores), _kept(scores, dropout, seed)
    dp = g @ _for_each_head(v, q).mT * kept
    ds = p * (dp - (dp * p).sum(-1, keepdim=True))
    scaled = ds * _scale(q, scale)
    return (
        (scaled @ _for_each_head(k, q)).to(q.dtype),
        per_group(scaled.mT @ q.float()),
        per_group((p * kept).mT @ g),
        ds.to(q.dtype) if wanted[3] else None,
    )


def _scale(q: Array, scale: float | None) -> Any:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _for_each_head(x: Array, q: Array) -> Array:
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _scores(q: Array, k: Array, bias: Array | None, is_causal: bool, scale: float | None) -> Array:
    scores = q.float() @ _for_each_head(k, q).mT * _scale(q, scale)
    if is_causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores if bias is None else scores + bias


def _probabilities(scores: Array) -> Array:
    """Return the softmax, with zeros for a row that is masked out entirely."""
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _kept(scores: Array, dropout: float, seed: Array) -> Any:
    if not dropout:
        return 1.0
    generator = torch.Generator(scores.device).manual_seed(int(seed))
    mask = torch.empty_like(scores).bernoulli_(1 - dropout, generator=generator)
    return mask / (1 - dropout) if dropout < 1 else mask


KERNELS: dict[str, Function] = {
    "_fused_sdp_choice": _choose,
    "_scaled_dot_product_efficient_attention": _forward,
    "_scaled_dot_product_efficient_attention_backward": _backward,
}
