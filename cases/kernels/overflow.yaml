name: batch_offset
title: A kernel finds its sequence in a batch of more than 2^31 elements
source: https://github.com/fla-org/flash-linear-attention/pull/1082
tags: [kernel, overflow, fixed]
backends: [torch]
requires: [triton]
checks: [overflow]
fuzz: false
dims:
  batch: {default: 3, max: 1000000}
  length: {default: 6, max: 4096}
inputs:
  x: {shape: [batch, length]}
code: |
  import torch
  import triton
  import triton.language as tl

  @triton.jit
  def start_of(sequence, length):
      return sequence.to(tl.int64) * length

  @triton.jit
  def running_sum(x, out, length, REVERSE: tl.constexpr, BLOCK: tl.constexpr):
      step = tl.arange(0, BLOCK)
      at = start_of(tl.program_id(0), length) + step
      total = tl.cumsum(tl.load(x + at, step < length, 0.0), 0, reverse=REVERSE)
      tl.store(out + at, total, step < length)

  def launch(x, reverse):
      x, length = x.contiguous(), x.shape[1]
      out = torch.empty_like(x)
      running_sum[(len(x),)](x, out, length, reverse, triton.next_power_of_2(length))
      return out

  class RunningSum(torch.autograd.Function):
      forward = staticmethod(lambda ctx, x: launch(x, False))
      backward = staticmethod(lambda ctx, g: launch(g, True))

  f = RunningSum.apply
bugs:
  product_in_int32:
    caught_by: overflow
    match: batch=524289, length=4096
    code: |
      @triton.jit
      def start_of(sequence, length):
          return sequence * length
---
name: scratch_offset
title: A backward pass addresses a scratch tensor that is far larger than any input
source: https://github.com/fla-org/flash-linear-attention/pull/769
description: The scratch tensor has an entry for each pair of tokens, so it passes 2^31 early.
tags: [kernel, overflow, fixed]
backends: [torch]
requires: [triton]
checks: [overflow]
fuzz: false
dims:
  tokens: {default: 5, max: 65000}
inputs:
  x: {shape: [tokens]}
code: |
  import torch
  import triton
  import triton.language as tl

  OFFSET = tl.constexpr(tl.int64)

  @triton.jit
  def pair_gradients(x, g, scratch, tokens, BLOCK: tl.constexpr):
      row = tl.program_id(0).to(OFFSET)
      for start in range(0, tokens, BLOCK):
          column = start + tl.arange(0, BLOCK)
          inside = column < tokens
          angle = tl.load(x + row) + tl.load(x + column, inside)
          weight = tl.load(g + row) + tl.load(g + column, inside)
          tl.store(scratch + row * tokens + column, weight * tl.cos(angle), inside)

  class PairSum(torch.autograd.Function):
      @staticmethod
      def forward(ctx, x):
          ctx.save_for_backward(x.contiguous())
          return (x[:, None] + x).sin().sum(1)

      @staticmethod
      def backward(ctx, g):
          scratch = g.new_empty(len(g), len(g))
          pair_gradients[(len(g),)](*ctx.saved_tensors, g.contiguous(), scratch, len(g), 64)
          return scratch.sum(1)

  f = PairSum.apply
bugs:
  row_in_int32:
    caught_by: overflow
    match: tokens=46342
    code: OFFSET = tl.constexpr(tl.int32)
