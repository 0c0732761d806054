name: $name
tags: [kernel, unwritten-memory]
backends: [torch]
requires: [triton]
fuzz: false
matrix:
  name:
    - padding_of_output:
        title: Packed sequences give an output that is defined at the padding after the last one
        source: https://github.com/Dao-AILab/flash-attention/issues/1228
        bugs:
          output_from_empty:
            {caught_by: memory, match: the value of, code: new_output = torch.empty_like}
    - padding_of_gradient:
        title: Packed sequences give a gradient that is zero at the padding after the last one
        source: https://github.com/fla-org/flash-linear-attention/pull/892
        bugs:
          gradient_from_empty:
            {caught_by: memory, match: the gradient of x, code: new_gradient = torch.empty_like}
inputs:
  x: {shape: [9]}
  bounds: {value: [0, 3, 7], dtype: int32}
code: |
  import torch
  import triton
  import triton.language as tl

  new_output = new_gradient = torch.zeros_like

  @triton.jit
  def centre(x, bounds, out, BLOCK: tl.constexpr):
      start, end = tl.load(bounds + tl.program_id(0)), tl.load(bounds + tl.program_id(0) + 1)
      at = start + tl.arange(0, BLOCK)
      values = tl.load(x + at, at < end, 0.0)
      tl.store(out + at, values - tl.sum(values) / (end - start), at < end)

  class Centre(torch.autograd.Function):
      @staticmethod
      def forward(ctx, x, bounds):
          ctx.bounds, out = bounds.contiguous(), new_output(x := x.contiguous())
          centre[(len(bounds) - 1,)](x, ctx.bounds, out, 8)
          return out

      @staticmethod
      def backward(ctx, g):
          out = new_gradient(g := g.contiguous())
          centre[(len(ctx.bounds) - 1,)](g, ctx.bounds, out, 8)
          return out, None

  f = Centre.apply
---
name: padding_of_saved_statistic
title: A backward kernel that reads whole blocks of a saved statistic finds its padding written
source: https://github.com/tile-ai/tilelang/pull/2461
description: The padding is multiplied by zero, which does not help if it holds a NaN.
tags: [kernel, unwritten-memory, fixed]
backends: [torch]
requires: [triton]
fuzz: false
inputs:
  x: {shape: [5]}
  w: {shape: [1]}
code: |
  import torch
  import triton
  import triton.language as tl

  new_saved = torch.zeros

  @triton.jit
  def forward_kernel(x, w, saved, n, BLOCK: tl.constexpr):
      at = tl.arange(0, BLOCK)
      tl.store(saved + at, tl.exp(tl.load(x + at, at < n) * tl.load(w)), at < n)

  @triton.jit
  def backward_kernel(g, x, w, saved, dx, dw, n, BLOCK: tl.constexpr):
      at = tl.arange(0, BLOCK)
      inner = tl.load(g + at, at < n, 0.0) * tl.load(saved + at)
      tl.store(dx + at, inner * tl.load(w), at < n)
      tl.store(dw, tl.sum(inner * tl.load(x + at, at < n, 0.0)))

  class Exp(torch.autograd.Function):
      @staticmethod
      def forward(ctx, x, w):
          saved = new_saved(8, dtype=x.dtype, device=x.device)
          forward_kernel[(1,)](x := x.contiguous(), w, saved, len(x), 8)
          ctx.save_for_backward(x, w, saved)
          return saved[: len(x)].clone()

      @staticmethod
      def backward(ctx, g):
          x, w, saved = ctx.saved_tensors
          dx, dw = torch.empty_like(x), torch.empty_like(w)
          backward_kernel[(1,)](g.contiguous(), x, w, saved, dx, dw, len(x), 8)
          return dx, dw

  f = Exp.apply
bugs:
  saved_from_empty:
    caught_by: memory
    match: loads saved \+ 5, which nobody wrote
    code: new_saved = torch.empty
