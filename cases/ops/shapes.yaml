# Functions that move, copy or drop elements. They are linear, so there is no second order to check.
name: $op
title: xp.$op
tags: [ops, shapes]
matrix:
  op:
    asarray:
      code: "f = lambda x: (xp.asarray(x), xp.asarray(x, copy=True))"
      known:
        - {backend: torch, versions: "<=2.11.0", check: gradient,
           reason: the copy is cut off from the gradient}
    astype: {code: "f = lambda x: (xp.astype(x, x.dtype), xp.astype(x, (1j * x).dtype))"}
    broadcast_arrays: {code: "f = lambda x: xp.broadcast_arrays(x[:, :1], x[:1])"}
    broadcast_to: {code: "f = lambda x: xp.broadcast_to(x[:1], (2, *x.shape))"}
    concat: {code: "f = lambda x: (xp.concat([x, x[:, 1:]], axis=1), xp.concat([x, x], axis=None))"}
    expand_dims: {code: "f = lambda x: (xp.expand_dims(x, axis=1), xp.expand_dims(x, axis=(0, -1)))"}
    flip: {code: "f = lambda x: (xp.flip(x), xp.flip(x, axis=-1))"}
    matrix_transpose: {code: "f = lambda x: xp.matrix_transpose(x)"}
    meshgrid:
      inputs: {x: {shape: [n]}}
      code: "f = lambda x: (xp.meshgrid(x, x[1:]), xp.meshgrid(x, x[1:], indexing='ij'))"
    moveaxis: {code: "f = lambda x: (xp.moveaxis(x, 0, -1), xp.moveaxis(x, (0, 1), (1, 2)))"}
    permute_dims: {code: "f = lambda x: xp.permute_dims(x, (2, 0, 1))"}
    repeat: {code: "f = lambda x: (xp.repeat(x, 2), xp.repeat(x, 3, axis=-1))"}
    reshape: {code: "f = lambda x: (xp.reshape(x, (-1,)), xp.reshape(x, x.shape[::-1]))"}
    roll: {code: "f = lambda x: (xp.roll(x, 1), xp.roll(x, (2, -5), axis=(1, 2)))"}
    squeeze: {code: "f = lambda x: xp.squeeze(x[:1, :1], axis=(0, 1))"}
    stack: {code: "f = lambda x: (xp.stack([x, 2 * x]), xp.stack([x, 2 * x], axis=-1))"}
    tile: {code: "f = lambda x: (xp.tile(x, (2,)), xp.tile(x, (2, 1, 2, 1)))"}
    tril: {code: "f = lambda x: (xp.tril(x), xp.tril(x, k=-1))"}
    triu: {code: "f = lambda x: (xp.triu(x), xp.triu(x, k=2))"}
    unstack: {code: "f = lambda x: xp.unstack(x, axis=1)"}
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [2, 3, n]}
overrides: {torch: {checks: [forward_mode]}}
fuzz: {examples: 8, checks: []}
