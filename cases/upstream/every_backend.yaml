# The function is smooth, one step of it is not, and the chain rule meets 0 * inf.
name: where_unselected_branch
title: The branch that `where` does not select has no part in the gradient
source: https://github.com/pytorch/pytorch/issues/68425
description: Near 0 this is 3 * x. The other branch gets a cotangent of zero, times an infinite slope.
tags: [upstream, not-finite]
inputs:
  x: {value: [0], dtype: float64}
code: |
  def f(x):
      return xp.where(x > 1, xp.sqrt(x), 3 * x)
expect:
  grad: {x: [3]}
known:
  - {check: finite, reason: gives NaN for 3}
---
name: svd_repeated_values
title: A matrix put together again from its SVD has a gradient when singular values repeat
source: https://github.com/jax-ml/jax/issues/2311
description: The function is the trace. The rule for the vectors divides by the gap between the values.
tags: [upstream, not-finite]
inputs:
  a: {value: [[2, 0], [0, 2]], dtype: float64}
code: |
  def f(a):
      u, s, vh = xp.linalg.svd(a, full_matrices=False)
      return xp.linalg.trace((u * s) @ vh)
expect:
  value: 4
  grad: {a: [[1, 0], [0, 1]]}
known:
  - {backend: torch, versions: "<=2.16.0", check: finite, reason: gives NaN for 1}
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN for 1}
