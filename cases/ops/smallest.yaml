# What the other files here found in the frameworks, each at its smallest input.
name: sign_of_i
title: The sign of a complex number turns with it, so its gradient is not zero
description: sign(z) is z / abs(z). At i, a step along the real axis moves it by that step.
tags: [ops, smallest, complex]
inputs:
  z: {value: ["1j"]}
code: |
  def f(z):
      return xp.sign(z)
expect:
  grad: {z: [1]}
known:
  - {backend: jax, versions: "<=0.11.2", check: gradient, reason: gives 0 for 1}
---
name: acosh_left_half_plane
title: The derivative of acosh is 1 / (sqrt(z - 1) * sqrt(z + 1)), left of the imaginary axis too
description: There 1 / sqrt(z * z - 1) has the opposite sign.
tags: [ops, smallest, complex]
inputs:
  z: {value: "-1+1j"}
code: |
  def f(z):
      return xp.acosh(z)
known:
  - {backend: jax, versions: "<=0.10.2", check: gradient, reason: the sign is flipped}
---
name: power_of_i
title: The tangent of i ** x along a real x is complex
description: At x = 2 it is -i * pi / 2, which has no real part at all.
tags: [ops, smallest, complex]
inputs:
  z: {value: ["1j"], grad: false}
  x: {value: [2]}
code: |
  def f(z, x):
      return z**x
checks: [forward_mode]
known:
  - {backend: torch, versions: "<=2.16.0", check: forward_mode, reason: gives 0 for -1.5708j}
---
name: complex_zero_to_the_zero
title: A complex z ** 0 is the constant 1, at zero too
tags: [ops, smallest, complex]
inputs:
  z: {value: ["0j"]}
  power: {value: ["0j"], grad: false}
code: |
  def f(z, power):
      return z**power
expect:
  value: [1]
known:
  - {backend: torch, versions: "<=2.16.0", check: value, reason: gives NaN for 1}
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN for 0}
---
name: nextafter_of_equals
title: nextafter(x, y) moves with x, also where the two are equal
tags: [ops, smallest]
inputs:
  x: {value: [1], dtype: float64}
  y: {value: [1], dtype: float64, grad: false}
code:
  torch: |
    from torch import nextafter as f
expect:
  grad: {x: [1]}
known:
  - {backend: torch, versions: "<=2.11.0", check: error, reason: no derivative is defined}
  - {backend: torch, versions: ">=2.13,<=2.16.0", check: gradient, reason: gives 0 where x is y}
---
name: std_of_one_element
title: The standard deviation of one element is always 0, and so is its gradient
tags: [ops, smallest]
inputs:
  x: {value: [1]}
code: |
  def f(x):
      return xp.std(x)
expect:
  value: 0
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN for 0}
---
name: ${op}_curvature
title: The second derivative of $op does not depend on the mode of the first
description: torch's forward rule uses the LU factors, which its backward pass takes for constants.
tags: [ops, smallest, linalg]
matrix:
  op:
    det:
      code: "f = lambda a: xp.linalg.det(a)"
      known: [{backend: torch, versions: "<=2.14.1", check: second_order, reason: gives 0.5 for 0}]
    slogdet:
      code: "f = lambda a: xp.linalg.slogdet(a)[1]"
      known: [{backend: torch, versions: "<=2.14.1", check: second_order, reason: gives 0 for -0.25}]
    solve:
      code: "f = lambda a: xp.linalg.solve(a, xp.ones_like(a))"
      known: [{backend: torch, versions: "<=2.14.1", check: second_order, reason: gives 0.125 for 0.25}]
backends: [torch]
inputs:
  a: {value: [[2]], dtype: float64}
checks: [forward_mode, second_order]
---
name: eigvals_column_major
title: eigvals leaves a column-major matrix as it was
tags: [ops, smallest, linalg]
inputs:
  a: {value: [[1, 2], [3, 4]], layout: transposed}
code: |
  def f(a):
      return xp.sum(xp.square(xp.linalg.eigvals(a)))
expect:
  value: 29
  grad: {a: [[2, 6], [4, 8]]}
known:
  - {backend: torch, device: cuda, versions: "<=2.11.0", check: mutation,
     reason: the input is overwritten}
---
name: solve_broadcast
title: solve broadcasts one matrix of right-hand sides over a stack of matrices
tags: [ops, smallest, linalg]
inputs:
  a: {value: [[[2]], [[4]]]}
  b: {value: [[1]]}
code: |
  def f(a, b):
      return xp.linalg.solve(a, b)
expect:
  value: [[[0.5]], [[0.25]]]
  grad: {a: [[[-0.25]], [[-0.0625]]], b: [[0.75]]}
known:
  - {backend: cupy, versions: "<=14.2.0", check: error, reason: raises ValueError}
---
name: at_copy
title: An update made to a copy passes the gradient on to the original
tags: [ops, smallest, indexing]
inputs:
  x: {value: [1, 2]}
code: |
  from array_api_extra import at

  def f(x):
      return at(x)[:1].set(0, copy=True)
expect:
  grad: {x: [0, 1]}
known:
  - {backend: torch, versions: "<=2.11.0", check: gradient, reason: "gives [0, 0] for [0, 1]"}
---
name: batch_norm_strided_weight
title: The gradient of batch_norm is the same when its weight is a strided view
tags: [ops, smallest]
inputs:
  x: {value: [[0, 1], [1, 3], [3, 4]], dtype: float64}
  weight: {value: [1, 2], dtype: float64, layout: strided}
code:
  torch: |
    from torch.nn.functional import batch_norm

    def f(x, weight):
        return batch_norm(x, None, None, weight, training=True)
known:
  - {backend: torch, versions: "<=2.16.0", check: [gradient, layout],
     reason: the host's backward pass ignores the weight's stride}
---
name: det_zero_column
title: det has a gradient where the first column is zero
tags: [ops, smallest, linalg]
backends: [jax]
inputs:
  a: {value: [[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 3]]}
code: "f = lambda a: xp.linalg.det(a)"
expect:
  grad: {a: [[6, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]}
known:
  - {backend: jax, versions: "<=0.12.2", check: gradient, reason: gives 0 for 6}
---
name: function_forward_twice
title: The forward-mode rule of an autograd.Function is differentiated in forward mode
tags: [ops, smallest]
inputs:
  x: {value: [1]}
checks: [forward_mode, second_order]
code:
  torch: |
    import torch

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x * x

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return 2 * ctx.saved_tensors[0] * g

        jvp = backward

    f = lambda x: Square.apply(x)
known:
  - {backend: torch, versions: "<=2.16.0", check: second_order, reason: gives 0 for 2}
