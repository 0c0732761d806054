"""Triton kernels with hand-written backward passes. Importing this needs Triton."""

import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit
def _silu(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    tl.store(y_ptr + at, x * tl.sigmoid(x), mask=at < n)


@triton.jit
def _silu_backward(x_ptr, g_ptr, out_ptr, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n).to(tl.float32)
    g = tl.load(g_ptr + at, mask=at < n).to(tl.float32)
    s = tl.sigmoid(x)
    tl.store(out_ptr + at, factor * g * s * (1 + x * (1 - s)), mask=at < n)


@triton.jit
def _product(a_ptr, b_ptr, out_ptr, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at), input_precision="tf32"))


def silu(fault=None):
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x := x.contiguous())
            y = torch.empty_like(x)
            _silu[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), BLOCK)
            return y

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            n, out = x.numel(), torch.zeros_like(x)
            blocks = n // BLOCK if fault == "tail" else triton.cdiv(n, BLOCK)
            g = g if fault == "strides" else g.contiguous()
            _silu_backward[(blocks,)](x, g, out, n, 1.001 if fault == "factor" else 1.0, BLOCK)
            return out

    return Silu.apply


def tf32_product(factor=1.0):
    def product(a, b):
        out = torch.empty(a.shape, dtype=a.dtype, device=a.device)
        _product[(1,)](a.contiguous(), b.contiguous(), out, len(a))
        return out

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return product(a, b)

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return factor * product(g, b.mT), product(a.mT, g)

    return Product.apply
