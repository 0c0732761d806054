# Elementwise functions. A `range` is the function's real domain.
name: $op
title: xp.$op of a real array
tags: [ops, elementwise]
matrix:
  op:
    - abs
    - acos: {inputs: {x: {range: [-1, 1]}}}
    - acosh: {inputs: {x: {range: [1, 5]}}}
    - asin: {inputs: {x: {range: [-1, 1]}}}
    - asinh
    - atan
    - atanh: {inputs: {x: {range: [-1, 1]}}}
    - ceil
    - conj
    - cos
    - cosh
    - exp
    - expm1
    - floor
    - log: {inputs: {x: {range: [0, 4]}}}
    - log1p: {inputs: {x: {range: [-1, 3]}}}
    - log2: {inputs: {x: {range: [0, 4]}}}
    - log10: {inputs: {x: {range: [0, 4]}}}
    - negative
    - positive
    - real
    - reciprocal
    - round
    - sign
    - sin
    - sinh
    - sqrt: {inputs: {x: {range: [0, 4]}}}
    - square
    - tan
    - tanh
    - trunc
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
code: |
  def f(x):
      return getattr(xp, op)(x)
checks: [second_order]
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 8, checks: []}
---
name: ${op}_complex
title: xp.$op of a complex array
tags: [ops, elementwise, complex]
matrix:
  op:
    - abs
    - acos
    - acosh:
        known:
          - {backend: jax, versions: "<=0.10.2", check: gradient,
             reason: the sign is wrong in the left half-plane}
    - asin
    - asinh
    - atan
    - atanh
    - conj
    - cos
    - cosh
    - exp
    - expm1
    - imag
    - log
    - log1p
    - log2
    - log10
    - negative
    - real
    - reciprocal
    - sign:
        known:
          - {backend: jax, versions: "<=0.11.2", check: gradient, reason: gives zeros}
          - {backend: torch, versions: "<=2.16.0", check: second_order,
             reason: array-api-compat writes into the result}
    - sin
    - sinh
    - sqrt
    - square
    - tan
    - tanh
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n], dtype: complex64}
code: |
  def f(x):
      return getattr(xp, op)(x)
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 8, checks: []}
---
name: $op
title: xp.$op of two real arrays, one of them broadcast
tags: [ops, elementwise]
matrix:
  op:
    - add
    - atan2
    - copysign
    - divide
    - floor_divide:
        known:
          - {backend: torch, versions: "<=2.16.0", check: error, reason: no derivative is defined}
    - hypot:
        known:
          - {backend: jax, versions: "<=0.11.2", kind: fuzz, check: second_order,
             reason: gives 0 where x and y have one size}
    - logaddexp
    - maximum
    - minimum
    - multiply
    - nextafter:
        known:
          - {backend: torch, versions: ">=2.13,<=2.16.0", kind: fuzz, check: [gradient, forward_mode],
             reason: gives 0 where x is y}
          - {backend: torch, versions: "<=2.11.0", check: error, reason: no derivative is defined}
          - {backend: jax, versions: "<=0.11.2", check: error, reason: no derivative is defined}
    - pow:
        inputs: {x: {range: [0, 4]}}
        known:
          - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: finite, match: where the input is 0,
             reason: the gradient of x ** 0.0 at 0 is NaN}
          - {backend: torch, versions: "<=2.16.0", kind: fuzz, check: second_order,
             reason: the derivative by both is 0 where y is 0}
    - remainder
    - subtract
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
  y: {shape: [n]}
code: |
  def f(x, y):
      return getattr(xp, op)(x, y)
checks: [second_order]
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 8, checks: []}
---
name: ${op}_complex
title: xp.$op of two complex arrays, and of a real and a complex one
tags: [ops, elementwise, complex]
matrix:
  op:
    - add
    - divide
    - multiply
    - pow:
        known:
          - {backend: torch, versions: "<=2.16.0", check: [forward_mode, second_order],
             reason: the tangent along a real exponent loses its imaginary part}
          - {backend: torch, versions: "<=2.16.0", kind: fuzz, check: value, reason: 0 ** 0 is NaN}
          - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: finite,
             reason: the gradient of z ** 0 at 0 is NaN}
          - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: value, match: is nan,
             reason: 0 to a complex power is NaN}
    - subtract
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  z: {shape: [3, n], dtype: complex64}
  w: {shape: [n], dtype: complex64}
  x: {shape: [n]}
code: |
  def f(z, w, x):
      return getattr(xp, op)(z, w), getattr(xp, op)(z, x)
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 8, checks: []}
---
name: $op
title: xp.$op, between arrays and between numbers
tags: [ops, elementwise]
matrix:
  op:
    clip:
      inputs: {y: {range: [-2, 0]}, z: {range: [0, 2]}}
      code: |
        def f(x, y, z):
            return xp.clip(x, y, z), xp.clip(x, -0.5, 0.5), xp.clip(x, max=z)
    where:
      code: |
        def f(x, y, z):
            return xp.where(x > 0.25, y, z), xp.where(y > 0.25, x, 0.0)
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
  y: {shape: [n]}
  z: {shape: [3, 1]}
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 8, checks: []}
