name: $op
title: xp.$op over every axis, over one, and over two that are kept
tags: [ops, reductions]
matrix:
  op:
    - max
    - mean
    - min
    - prod:
        dims: {m: {min: 0}, n: {min: 0}}
        known:
          - {backend: torch, device: [sim, cuda], versions: "<=2.16.0", check: host_read,
             reason: the backward pass looks for zeros}
    - std:
        known:
          - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: finite,
             reason: NaN over an axis of one element}
          - {backend: torch, versions: "<=2.16.0", kind: fuzz, check: second_order, match: is nan,
             reason: NaN over an axis of one element}
    - sum: {dims: {m: {min: 0}, n: {min: 0}}}
    - var
dims: {m: {default: 3}, n: {default: 4}}
inputs:
  x: {shape: [2, m, n]}
code: |
  def f(x):
      reduce = getattr(xp, op)
      return reduce(x), reduce(x, axis=1), reduce(x, axis=(0, -1), keepdims=True)
checks: [second_order]
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 16, checks: []}
---
name: ${op}_complex
title: xp.$op of a complex array
tags: [ops, reductions, complex]
matrix:
  op:
    - cumulative_prod:
        known: &reads
          - {backend: torch, device: [sim, cuda], versions: "<=2.16.0", check: host_read,
             reason: the backward pass looks for zeros}
    - cumulative_sum
    - diff
    - mean
    - prod: {known: *reads}
    - sum
dims: {n: 4}
inputs:
  x: {shape: [3, n], dtype: complex64}
code: |
  def f(x):
      return getattr(xp, op)(x, axis=1)
fuzz: 12
---
name: ${op}_corrected
title: xp.$op with Bessel's correction
tags: [ops, reductions]
matrix:
  op: [std, var]
dims: {n: {default: 4, min: 2}}
inputs:
  x: {shape: [3, n]}
code: |
  def f(x):
      return getattr(xp, op)(x, axis=1, correction=1)
fuzz: 12
---
name: $op
title: xp.$op along each axis
tags: [ops, reductions]
matrix:
  op:
    cumulative_prod:
      known:
        - {backend: torch, device: [sim, cuda], versions: "<=2.16.0", check: host_read,
           reason: the backward pass looks for zeros}
        - {backend: torch, versions: "<=2.16.0", kind: fuzz, check: second_order, match: over forward,
           reason: the tangent's own derivative is wrong at a zero}
      code: &running |
        def f(x):
            accumulate = getattr(xp, op)
            return accumulate(x, axis=0), accumulate(x, axis=-1, include_initial=True)
    cumulative_sum: {code: *running}
    diff:
      code: |
        def f(x):
            return xp.diff(x, axis=0, n=2), xp.diff(x, prepend=x[:, -1:], append=2 * x)
    sort:
      code: |
        def f(x):
            return xp.sort(x), xp.sort(x, axis=0, descending=True)
dims: {n: {default: 4, min: 0}}
inputs:
  x: {shape: [3, n]}
checks: [second_order]
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 16, checks: []}
