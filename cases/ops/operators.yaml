name: operator_$op
title: The operator `$op`, between arrays and with a number on either side
tags: [ops, operators]
matrix:
  op:
    - add
    - sub
    - mul
    - truediv
    - floordiv:
        known: &undefined
          - {backend: torch, versions: "<=2.16.0", check: error, reason: no derivative is defined}
    - mod: {code: "f = lambda x, y: (x % y, x % 2)"}
    - rmod: {code: "f = lambda x, y: 1.5 % x", known: *undefined}
    - pow:
        inputs: {x: {range: [0, 4]}}
        known:
          - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: finite, match: where the input is 0,
             reason: the gradient of x ** 0.0 at 0 is NaN}
          - {backend: torch, versions: "<=2.16.0", kind: fuzz, check: second_order,
             reason: the derivative by both is 0 where y is 0}
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
  y: {shape: [n]}
code: |
  import operator

  def f(x, y):
      apply = getattr(operator, op)
      return apply(x, y), apply(x, 2), apply(1.5, x)
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 8, checks: []}
---
name: operator_$op
title: The operator `$op`, which may write into its left side
tags: [ops, operators]
matrix:
  op:
    - iadd
    - isub
    - imul
    - itruediv
    - ifloordiv:
        known:
          - {backend: torch, versions: "<=2.16.0", check: error, reason: no derivative is defined}
    - imod
    - ipow:
        inputs: {x: {range: [0, 4]}}
        known:
          - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: finite, match: where the input is 0,
             reason: the gradient of x ** 0.0 at 0 is NaN}
    - imatmul: {inputs: {y: {shape: [n, n]}}}
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
  y: {shape: [n]}
code: |
  import operator

  def f(x, y):
      return getattr(operator, op)(2 * x, y)
fuzz: 8
---
name: operator_$op
title: The operator `$op`, on a real and on a complex array
tags: [ops, operators, complex]
matrix:
  op: [abs, neg, pos]
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
  z: {shape: [3, n], dtype: complex64}
code: |
  import operator

  def f(x, z):
      return getattr(operator, op)(x), getattr(operator, op)(z)
fuzz: 8
---
name: operator_$op
title: The operator `$op`, between matrices and vectors
tags: [ops, operators]
matrix:
  op: [matmul]
dims: {m: {default: 3, min: 0}, n: {default: 4, min: 0}}
inputs:
  a: {shape: [m, n]}
  u: {shape: [m]}
  v: {shape: [n]}
code: |
  def f(a, u, v):
      return a @ a.T, a @ v, u @ a, v @ v
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 12, checks: []}
---
name: operator_pow_whole
title: Whole powers, which are smooth at zero and below it
tags: [ops, operators]
dims: {n: {default: 4, min: 0}}
inputs:
  x: {value: [[0, -1, 2, -0.5], [1, 0, -3, 0.25], [0, 0, 1.5, -2]], shape: [3, n]}
code: |
  def f(x):
      return x**0, x**1, x**2, x**3, x**2.0
checks: [second_order]
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 12, checks: []}
---
name: methods_$kind
title: The methods and attributes that all four libraries have, for $kind
tags: [ops, methods]
matrix:
  kind:
    shapes:
      code: |
        def f(x):
            flat = x.flatten(), x.ravel(), x[:1].squeeze(0), x.diagonal(1)
            return flat, x.T, x.mT, x.swapaxes(0, 1), x.reshape(x.shape[1], 3)
    reductions:
      dims: {n: {min: 1}}
      code: "f = lambda x: (x.sum(), x.sum(1), x.mean(0), x.max(), x.min(), x.cumsum(1))"
    complex_parts:
      inputs: {x: {dtype: complex64}}
      code: "f = lambda x: (x.real, x.imag, x.conj())"
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
fuzz: 8
