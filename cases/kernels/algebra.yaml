name: grouped_norm
title: The backward kernel of a grouped norm uses the groups of the forward pass
source: https://github.com/state-spaces/mamba/pull/547
tags: [kernel, fixed]
backends: [torch]
requires: [triton]
fuzz: false
matrix:
  dtype: [float32, bfloat16]
inputs:
  x: {shape: [2, 8], dtype: $dtype}
  group: {const: 4}
code: |
  import torch
  import triton
  import triton.language as tl

  def group_in_backward(ctx, x):
      return ctx.group

  @triton.jit
  def normalise(x, g, out, GROUP: tl.constexpr):
      at = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
      values = tl.load(x + at).to(tl.float32)
      scale = tl.rsqrt(tl.sum(values * values))
      result = values * scale
      if g is not None:
          cotangent = tl.load(g + at).to(tl.float32)
          result = scale * (cotangent - result * tl.sum(cotangent * result))
      tl.store(out + at, result)

  def launch(x, g, group):
      out = torch.empty_like(x)
      normalise[(x.numel() // group,)](x, g, out, group)
      return out

  class GroupedNorm(torch.autograd.Function):
      @staticmethod
      def forward(ctx, x, group):
          ctx.save_for_backward(x := x.contiguous())
          ctx.group = group
          return launch(x, None, group)

      @staticmethod
      def backward(ctx, g):
          (x,) = ctx.saved_tensors
          return launch(x, g.contiguous(), group_in_backward(ctx, x)), None

  f = GroupedNorm.apply
bugs:
  whole_row_taken:
    caught_by: gradient
    code: |
      def group_in_backward(ctx, x):
          return x.shape[-1]
---
name: loss_per_token
title: An unreduced loss scales each token's gradient by that token's cotangent
source: https://github.com/linkedin/Liger-Kernel/pull/1298
description: With a cotangent of ones, as from `loss.sum()`, the bug gives the right gradient.
tags: [kernel, fixed]
backends: [torch]
requires: [triton]
fuzz: {examples: 8, layouts: [contiguous, transposed]}
dims: {tokens: 3, classes: 5}
inputs:
  logits: {shape: [tokens, classes]}
  target: {shape: [tokens], dtype: int64, range: [0, classes]}
code: |
  import torch
  import triton
  import triton.language as tl

  @triton.jit
  def cotangent_of(g, token):
      return tl.load(g + token)

  @triton.jit
  def cross_entropy(logits, target, g, out, classes, BLOCK: tl.constexpr):
      token, column = tl.program_id(0), tl.arange(0, BLOCK)
      at, inside = token * classes + column, column < classes
      row = tl.load(logits + at, inside, -float("inf"))
      row -= tl.max(row)
      row -= tl.log(tl.sum(tl.exp(row)))
      chosen = column == tl.load(target + token)
      if g is None:
          tl.store(out + token, -tl.sum(tl.where(chosen, row, 0)))
      else:
          tl.store(out + at, cotangent_of(g, token) * (tl.exp(row) - chosen), inside)

  def launch(logits, target, g, out):
      tokens, classes = logits.shape
      cross_entropy[(tokens,)](logits, target, g, out, classes, triton.next_power_of_2(classes))
      return out

  class CrossEntropy(torch.autograd.Function):
      @staticmethod
      def forward(ctx, logits, target):
          ctx.save_for_backward(logits := logits.contiguous(), target := target.contiguous())
          return launch(logits, target, None, logits.new_empty(len(logits)))

      @staticmethod
      def backward(ctx, g):
          logits, target = ctx.saved_tensors
          return launch(logits, target, g.contiguous(), torch.empty_like(logits)), None

  f = CrossEntropy.apply
bugs:
  cotangent_taken_for_a_scalar:
    caught_by: gradient
    code: |
      @triton.jit
      def cotangent_of(g, token):
          return tl.load(g)
