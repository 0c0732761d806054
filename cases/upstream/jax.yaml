name: logsumexp_zero_weight
title: A weight of zero in logsumexp still has a gradient
source: https://github.com/jax-ml/jax/issues/22398
description: Entries whose weight is zero are masked out, and their derivative goes with them.
tags: [upstream, wrong-gradient]
inputs:
  x: {value: [1, 2, 3], dtype: float64, grad: false}
  b: {value: [1, 0, 1], dtype: float64}
code:
  jax: |
    from jax.scipy.special import logsumexp

    def f(x, b):
        return logsumexp(xp.log(x), b=b)
expect:
  grad: {b: [0.25, 0.5, 0.75]}
known:
  - {backend: jax, versions: "<=0.12.2", check: gradient, reason: "gives [0.25, 0, 0.75]"}
---
name: expm1_far_left
title: The gradient of expm1 at -45 is exp(-45), not zero
source: https://github.com/jax-ml/jax/issues/39794
description: >
  The derivative is computed as the value plus one, and the value has been rounded to -1. Finite
  differences see a constant here as well, so `expect` says what is right.
tags: [upstream, wrong-gradient]
inputs:
  x: {value: [-45], dtype: float64}
code: |
  def f(x):
      return xp.expm1(x)
expect:
  grad: {x: [2.8625185805493937e-20]}
tolerance: {atol: 0}
known:
  - {backend: jax, versions: "<=0.11.2", check: gradient, reason: gives 0 for 2.86e-20}
  - {backend: torch, versions: "<=2.16.0", check: gradient, reason: gives 0 for 2.86e-20}
---
name: logsumexp_masked_overflow
title: A large entry that `where` leaves out of logsumexp does not spoil the gradient
source: https://github.com/jax-ml/jax/issues/23842
description: NaN up to JAX 0.4.38 by the report, and right from 0.5.0.
tags: [upstream, fixed]
inputs:
  x: {value: [1, 900, 1], dtype: float64}
  keep: {value: [true, false, true]}
code:
  jax: |
    from jax.scipy.special import logsumexp

    def f(x, keep):
        return logsumexp(x, where=keep)
expect:
  grad: {x: [0.5, 0, 0.5]}
bugs:
  masked_after_exp:
    description: The entry is left out of the sum only after its exponential has overflowed.
    caught_by: finite
    code: |
      def logsumexp(x, where):
          return xp.log(xp.sum(xp.exp(x), where=where))
---
name: i0_curvature
title: The second derivative of i0 at 0 is 1/2
source: https://github.com/jax-ml/jax/issues/40627
tags: [upstream, second-order, fixed]
inputs:
  x: {value: [0], dtype: float64}
code:
  jax: |
    from jax.numpy import i0 as f
checks: [second_order]
expect:
  grad: {x: [0]}
known:
  - {backend: jax, versions: "<=0.10.2", check: second_order, reason: gives 0 for 0.5}
---
name: special_i0_at_zero
title: The Bessel function i0 is even, so its gradient at 0 is 0
source: https://github.com/jax-ml/jax/issues/40628
tags: [upstream, wrong-gradient]
inputs:
  x: {value: [0], dtype: float64}
code:
  jax: |
    from jax.scipy.special import i0 as f
  torch: |
    from torch.special import i0 as f
expect:
  grad: {x: [0]}
known:
  - {backend: jax, versions: "<=0.10.2", check: gradient, reason: gives 1 for 0}
---
name: ldexp_at_zero
title: The gradient of ldexp(x, 1) is 2 at zero, as everywhere
source: https://github.com/jax-ml/jax/issues/37992
description: Zero is passed through untouched to keep its sign, and so is its cotangent.
tags: [upstream, wrong-gradient]
inputs:
  x: {value: [0, 1]}
code:
  jax: |
    def f(x):
        return xp.ldexp(x, 1)
expect:
  grad: {x: [2, 2]}
known:
  - {backend: jax, versions: "<=0.11.2", check: gradient, reason: gives 1 for 2}
---
name: sinc_near_zero
title: The gradient of sinc just beside 0 is next to nothing
source: https://github.com/jax-ml/jax/issues/40629
description: The quotient rule subtracts two terms of size 1 / x, and rounding is all that is left.
tags: [upstream, wrong-gradient]
backends: [torch, jax]
inputs:
  x: {value: [1e-16, 7e-16, 0.5], dtype: float64}
code: |
  def f(x):
      return xp.sinc(x)
expect:
  grad: {x: [-3.28987e-16, -2.30291e-15, -1.2732395447351628]}
known:
  - {backend: jax, versions: "<=0.10.2", check: gradient, reason: gives 1.57 for -3e-16}
---
name: polynomial_at_zero
title: The constant term of a polynomial adds nothing to its gradient at 0
source: https://github.com/jax-ml/jax/issues/14397
tags: [upstream, fixed]
inputs:
  x: {value: [0]}
  powers: {value: [0, 1, 2], dtype: int32}
code: |
  def power(x, k):
      return x**k

  def f(x, powers):
      return xp.sum(power(x, powers))
expect:
  value: 1
  grad: {x: [1]}
bugs:
  zero_times_infinity:
    description: The rule k * x ** (k - 1) is applied to k = 0 as well.
    caught_by: finite
    code: |
      from gradharness import custom_vjp

      power = custom_vjp(power)

      @power.backward
      def _(g, x, k):
          k = xp.astype(k, x.dtype)
          return xp.sum(g * k * x ** (k - 1), axis=0, keepdims=True), None
---
name: log_sigmoid_at_zero
title: The gradient of log_sigmoid at 0 is 1/2
source: https://github.com/jax-ml/jax/issues/2140
tags: [upstream, fixed]
inputs:
  x: {value: [0]}
code:
  jax: |
    from jax.nn import log_sigmoid as f
  torch: |
    from torch.nn.functional import logsigmoid as f
expect:
  grad: {x: [0.5]}
bugs:
  two_kinks:
    description: A stable formula joins two kinks at zero, whose subgradients do not add up.
    caught_by: gradient
    code: |
      def f(x):
          return xp.where(x < 0, x, 0.0) - xp.log1p(xp.exp(-xp.where(x < 0, -x, x * (x > 0))))
