# One RMSNorm, and the ways in which public ones have gone wrong. Each program of its backward
# kernel takes a few rows, and writes a row of partial sums for the weight.
name: rms_norm_$fault
tags: [kernel]
backends: [torch]
requires: [triton]
fuzz: false
matrix:
  fault:
    - strided_cotangent:
        title: A backward kernel takes a cotangent that is not contiguous
        source: https://github.com/fla-org/flash-linear-attention/pull/871
        bugs:
          strides_assumed: {caught_by: layout, code: "dense = lambda g: g"}
    - shared_cotangent:
        title: A backward kernel leaves its cotangent as it was
        source: https://github.com/linkedin/Liger-Kernel/pull/1305
        bugs:
          written_in_place: {caught_by: mutation, code: "new_gradient = lambda g: g"}
    - weight_gradient:
        title: The weight of a fused norm gets a gradient
        source: https://github.com/unslothai/unsloth/issues/4533
        bugs:
          none_returned: {caught_by: gradient, code: "total = lambda partial_sums: None"}
    - last_share:
        title: A program touches no row past the last, however the rows are shared out
        source: https://github.com/fla-org/flash-linear-attention/pull/796
        bugs:
          rows_past_the_end:
            caught_by: memory
            match: outside that tensor
            code: |
              @triton.jit
              def end_of_share(first, rows, SHARE: tl.constexpr):
                  return first + SHARE
    - partial_sums:
        title: The partial sums have a row for the last program, whose share is not full
        source: https://github.com/BobMcDear/attorch/issues/18
        bugs:
          rounded_down:
            caught_by: memory
            match: stores to partial_sums
            code: "rows_of_sums = lambda rows: rows // SHARE"
    - own_row:
        title: Each program writes its own row of the partial sums
        source: https://github.com/ByteDance-Seed/Triton-distributed/issues/180
        bugs:
          all_write_row_0:
            caught_by: memory
            match: a race
            code: |
              @triton.jit
              def row_of_program():
                  return 0
inputs:
  x: {shape: [5, 6]}
  weight: {shape: [6]}
code: |
  import torch
  import triton
  import triton.language as tl

  SHARE = 2
  dense, new_gradient = torch.Tensor.contiguous, torch.empty_like

  def total(partial_sums):
      return partial_sums.sum(0)

  def rows_of_sums(rows):
      return triton.cdiv(rows, SHARE)

  @triton.jit
  def end_of_share(first, rows, SHARE: tl.constexpr):
      return tl.minimum(first + SHARE, rows)

  @triton.jit
  def row_of_program():
      return tl.program_id(0)

  @triton.jit
  def forward_kernel(x, weight, out, width, BLOCK: tl.constexpr):
      column = tl.arange(0, BLOCK)
      at, inside = tl.program_id(0) * width + column, column < width
      row = tl.load(x + at, inside, 0.0).to(tl.float32)
      scale = tl.rsqrt(tl.sum(row * row) / width + 1e-6)
      tl.store(out + at, row * scale * tl.load(weight + column, inside), inside)

  @triton.jit
  def backward_kernel(
      g, x, weight, dx, partial_sums, rows, width, SHARE: tl.constexpr, BLOCK: tl.constexpr
  ):
      column = tl.arange(0, BLOCK)
      inside, first = column < width, tl.program_id(0) * SHARE
      sums = tl.zeros([BLOCK], tl.float32)
      for i in range(first, end_of_share(first, rows, SHARE)):
          row = tl.load(x + i * width + column, inside, 0.0).to(tl.float32)
          cotangent = tl.load(g + i * width + column, inside, 0.0).to(tl.float32)
          scale = tl.rsqrt(tl.sum(row * row) / width + 1e-6)
          unit = row * scale
          weighted = cotangent * tl.load(weight + column, inside, 0.0).to(tl.float32)
          along = tl.sum(weighted * unit) / width
          tl.store(dx + i * width + column, scale * (weighted - unit * along), inside)
          sums += cotangent * unit
      tl.store(partial_sums + row_of_program() * width + column, sums, inside)

  class RMSNorm(torch.autograd.Function):
      @staticmethod
      def forward(ctx, x, weight):
          x, weight, width = x.contiguous(), weight.contiguous(), len(weight)
          ctx.save_for_backward(x, weight)
          out = torch.empty_like(x)
          forward_kernel[(len(x),)](x, weight, out, width, 8)
          return out

      @staticmethod
      def backward(ctx, g):
          x, weight = ctx.saved_tensors
          (rows, width), dx = x.shape, new_gradient(g := dense(g))
          partial_sums = x.new_zeros(rows_of_sums(rows), width)
          grid = (triton.cdiv(rows, SHARE),)
          backward_kernel[grid](g, x, weight, dx, partial_sums, rows, width, SHARE, 8)
          return dx, total(partial_sums)

  f = RMSNorm.apply
