# The transforms are linear, so there is no second order to check.
name: fft_$op
title: xp.fft.$op as it is, cut short and padded, in each normalisation
tags: [ops, fft, complex]
matrix:
  op:
    - fft
    - ifft
    - irfft
    - hfft
    - rfft: {inputs: {x: {dtype: float32}}}
    - ihfft: {inputs: {x: {dtype: float32}}}
dims: {n: {default: 4, min: 2, max: 9}}
inputs:
  x: {shape: [3, n], dtype: complex64}
code: |
  def f(x):
      transform = getattr(xp.fft, op)
      padded = 2 * x.shape[-1] + 1
      return (
          transform(x),
          transform(x, n=2, axis=0, norm="ortho"),
          transform(x, n=padded, norm="forward"),
      )
overrides: {torch: {checks: [forward_mode]}}
fuzz: {examples: 8, checks: []}
---
name: fft_$op
title: xp.fft.$op over every axis, and over two in reverse order with other sizes
tags: [ops, fft, complex]
matrix:
  op:
    - fftn
    - ifftn
    - irfftn
    - rfftn: {inputs: {x: {dtype: float32}}}
dims: {n: {default: 4, min: 2, max: 9}}
inputs:
  x: {shape: [2, 3, n], dtype: complex64}
code: |
  def f(x):
      transform = getattr(xp.fft, op)
      return transform(x), transform(x, s=(3, 5), axes=(2, 1), norm="ortho")
overrides: {torch: {checks: [forward_mode]}}
fuzz: {examples: 8, checks: []}
---
name: fft_$op
title: xp.fft.$op, which is not its own inverse at odd sizes
tags: [ops, fft]
matrix:
  op: [fftshift, ifftshift]
dims: {n: 4}
inputs:
  x: {shape: [3, n]}
code: |
  def f(x):
      shift = getattr(xp.fft, op)
      return shift(x), shift(x, axes=0)
fuzz: 8
