# Correct code that other gradient checkers reject. These must pass with no tolerance of their own.
name: conv1d_float32
title: conv1d is right in float32, where finite differences are too coarse to show it
source: https://github.com/pytorch/pytorch/issues/114217
tags: [upstream, false-alarm]
dims: {length: {default: 10, min: 3}}
inputs:
  x: {shape: [2, 4, length]}
  weight: {shape: [5, 4, 3]}
  bias: {shape: [5]}
code:
  torch: |
    from torch.nn.functional import conv1d

    def f(x, weight, bias):
        return conv1d(x, weight, bias)
fuzz: 16
---
name: max_$point
title: The gradient of max is right at a $point
source: https://github.com/pytorch/pytorch/issues/114233
description: >
  At a tie any split of the cotangent is right. Beside 1e13, a step of 1e-6 is lost to rounding.
tags: [upstream, false-alarm]
matrix:
  point:
    tie: {inputs: {x: {value: [1, 1]}}}
    huge_value: {inputs: {x: {value: [1e13, 1]}}}
inputs:
  x: {dtype: float64}
code: |
  def f(x):
      return xp.max(x)
---
name: tanh_float16
title: tanh is right in float16
source: https://github.com/jax-ml/jax/issues/7742
tags: [upstream, false-alarm]
inputs:
  x: {value: 0.8, dtype: float16}
code: |
  def f(x):
      return xp.tanh(x)
---
name: square_of_3000
title: x * x is right in float32 at 3000, where a small step changes nothing
source: https://github.com/jax-ml/jax/issues/7742
tags: [upstream, false-alarm]
inputs:
  x: {value: 3000}
code: |
  def f(x):
      return x * x
---
name: cholesky_symmetric
title: cholesky is right along the symmetric matrices, on which alone it is defined
source: https://github.com/jax-ml/jax/issues/40421
tags: [upstream, false-alarm]
inputs:
  a: {value: [[3, 1], [1, 2]], dtype: float64, domain: spd}
code: |
  def f(a):
      return xp.linalg.cholesky(a)
---
name: complex_convention
title: The gradient of abs(z) ** 2 is right in JAX's convention and in torch's, its conjugate
source: https://github.com/jax-ml/jax/issues/9110
description: jax.grad gives 2-4j and torch 2+4j. Gradients are reported in torch's convention.
tags: [upstream, false-alarm, complex]
inputs:
  z: {value: "1+2j", dtype: complex128}
code: |
  def f(z):
      return xp.abs(z) ** 2
expect:
  value: 5
  grad: {z: "2+4j"}
