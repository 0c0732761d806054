name: two_tilings
title: A backward kernel that tiles two gradients on one grid is right in every configuration
source: https://github.com/intel/intel-xpu-backend-for-triton/pull/7317
description: The grid is sized for one tile, so the other must be no smaller.
tags: [kernel, autotuning, fixed]
backends: [torch]
requires: [triton]
fuzz: false
inputs:
  a: {shape: [12]}
  b: {shape: [12]}
code: |
  import torch
  import triton
  import triton.language as tl

  def usable(tiles):
      return tiles["TILE_A"] == tiles["TILE_B"]

  @triton.autotune(
      [triton.Config({"TILE_A": a, "TILE_B": b}) for a in (4, 8) for b in (4, 8)],
      key=["n"],
      prune_configs_by={
          "early_config_prune": lambda configs, *_, **__: [c for c in configs if usable(c.kwargs)]
      },
  )
  @triton.jit
  def both_gradients(g, a, b, da, db, n, TILE_A: tl.constexpr, TILE_B: tl.constexpr):
      i = tl.program_id(0) * TILE_A + tl.arange(0, TILE_A)
      tl.store(da + i, tl.load(g + i, i < n) * tl.load(b + i, i < n), i < n)
      j = tl.program_id(0) * TILE_B + tl.arange(0, TILE_B)
      tl.store(db + j, tl.load(g + j, j < n) * tl.load(a + j, j < n), j < n)

  class Product(torch.autograd.Function):
      @staticmethod
      def forward(ctx, a, b):
          ctx.save_for_backward(a.contiguous(), b.contiguous())
          return a * b

      @staticmethod
      def backward(ctx, g):
          saved = ctx.saved_tensors
          n, gradients = len(g), [torch.zeros_like(x) for x in saved]
          launch = both_gradients[lambda tiles: (triton.cdiv(n, tiles["TILE_A"]),)]
          launch(g.contiguous(), *saved, *gradients, n)
          return tuple(gradients)

  f = Product.apply
bugs:
  every_pair_allowed:
    caught_by: gradient
    match: TILE_A=8, TILE_B=4
    code: |
      def usable(tiles):
          return True
