# What benchmarks/field/hunt.py found in JAX, each at its smallest input.
name: unique_passes_gradient
title: The distinct values of an array move with it
tags: [hunt]
inputs:
  x: {value: [0.5], dtype: float64}
allow: {host_read: any, transfer: any, scalar_index: any}
expect:
  grad: {x: [1]}
code:
  jax: |
    import jax.numpy as jnp

    def f(x):
        return jnp.unique(x)
known:
  - {backend: jax, versions: "<=0.12.2", check: gradient, reason: gives 0}
---
name: float_power_of_zero
title: x ** 0.0 is constant, so its gradient is 0 at 0 too
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [0]}
code:
  jax: |
    import jax.numpy as jnp

    def f(x):
        return x ** jnp.zeros_like(x)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: clamp_at_its_own_bound
title: clamp(low, x, x) is x
tags: [hunt]
inputs:
  x: {value: [1], dtype: float64}
expect:
  grad: {x: [1]}
code:
  jax: |
    from jax import lax

    def f(x):
        return lax.clamp(lax.full_like(x, 0.5), x, x)
known:
  - {backend: jax, versions: "<=0.12.2", check: gradient, reason: gives 0}
---
name: boxcox_at_lambda_zero
title: At lambda = 0, the derivative of boxcox by lambda is log(x) ** 2 / 2
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [0.240226507]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.boxcox(2.0, x)
known:
  - {backend: jax, versions: "<=0.12.2", check: gradient, reason: gives 0}
---
name: expn_of_order_zero
title: expn(0, x) is exp(-x) / x
tags: [hunt]
inputs:
  x: {value: [1], dtype: float64}
expect:
  grad: {x: [-0.7357588823]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.expn(0, x)
known:
  - {backend: jax, versions: "<=0.11.2", check: finite, reason: gives NaN}
---
name: factorial_below_zero
title: factorial is 0 for every negative number
tags: [hunt]
inputs:
  x: {value: [-1], dtype: float64}
expect:
  grad: {x: [0]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.factorial(x)
known:
  - {backend: jax, versions: "<=0.11.2", check: finite, reason: gives NaN}
---
name: hyp1f1_at_a_zero
title: hyp1f1 depends on its first parameter at 0 too
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [1.317902151]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.hyp1f1(x, 1.0, 1.0)
known:
  - {backend: jax, versions: "<=0.12.2", check: gradient, reason: gives 0}
---
name: hyp1f1_where_the_series_ends
title: hyp1f1 is smooth in its first parameter at -1
tags: [hunt]
inputs:
  x: {value: [-1], dtype: float64}
expect:
  grad: {x: [0.7182818285]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.hyp1f1(x, 1.0, 1.0)
known:
  - {backend: jax, versions: "<=0.12.2", check: [finite, gradient], reason: gives NaN or 1}
---
name: poch_at_zero
title: poch(x, 2) is x * (x + 1)
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [1]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.poch(x, 2.0)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: spence_at_one
title: The derivative of spence is log(x) / (1 - x), which tends to -1
tags: [hunt]
inputs:
  x: {value: [1], dtype: float64}
expect:
  grad: {x: [-1]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.spence(x)
known:
  - {backend: jax, versions: "<=0.12.2", check: gradient, reason: gives 0}
---
name: spence_at_two
title: The derivative of spence at 2 is -log(2)
tags: [hunt]
inputs:
  x: {value: [2], dtype: float64}
expect:
  grad: {x: [-0.6931471806]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.spence(x)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: loggamma_of_complex
title: The complex loggamma has a gradient
tags: [hunt]
inputs:
  x: {value: ["0.3+0.4j"]}
allow: {host_read: any}
code:
  jax: |
    from jax.scipy.special import loggamma as f
known:
  - {backend: jax, versions: "<=0.12.2", check: error, reason: its loop cannot be transposed}
---
name: gennorm_cdf_at_zero
title: The derivative of a cdf is the density, at the centre too
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [0.5641895835]}
code:
  jax: |
    from jax.scipy import stats

    def f(x):
        return stats.gennorm.cdf(x, 2.0)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: gamma_sf_below_support
title: gamma.sf is 1 for every negative number
tags: [hunt]
inputs:
  x: {value: [-1], dtype: float64}
expect:
  grad: {x: [0]}
code:
  jax: |
    from jax.scipy import stats

    def f(x):
        return stats.gamma.sf(x, 1.5)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: pareto_cdf_at_zero
title: pareto.cdf is 0 everywhere below 1
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [0]}
code:
  jax: |
    from jax.scipy import stats

    def f(x):
        return stats.pareto.cdf(x, 1.5)
known:
  - {backend: jax, versions: "<=0.11.2", check: finite, reason: gives NaN}
---
name: density_outside_support
title: Outside its support, a density is 0 for every parameter
tags: [hunt]
inputs:
  x: {value: [1.5], dtype: float64}
expect:
  grad: {x: [0]}
code:
  jax: |
    from jax.scipy import stats

    def f(x):
        return stats.chi2.pdf(-1.0, x)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: rotation_by_zero
title: A rotation is smooth in its rotation vector at zero
tags: [hunt]
inputs:
  v: {value: [0, 0, 0], dtype: float64}
expect:
  grad: {v: [0.5, 0.5, 0.5]}
code:
  jax: |
    from jax.scipy.spatial.transform import Rotation

    def f(v):
        return Rotation.from_rotvec(v).as_quat()
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: logaddexp_of_nothing_in_jax
title: A sum of no probabilities passes no gradient
tags: [hunt]
inputs:
  x: {value: [0.5], dtype: float64}
expect:
  grad: {x: [1]}
code:
  jax: |
    from jax.numpy import inf, logaddexp

    def f(x):
        return logaddexp(logaddexp(x - inf, x - inf), x)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: xlogy_of_zeros_in_jax
title: xlogy(0, y) is 0 for every y, and so is its gradient
tags: [hunt]
inputs:
  y: {value: [0], dtype: float64}
expect:
  grad: {y: [0]}
code:
  jax: |
    from jax.scipy import special

    def f(y):
        return special.xlogy(0.0, y)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: gammainc_at_zero
title: gammainc(1, x) is 1 - exp(-x)
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [1]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.gammainc(1.0, x)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: betainc_at_zero
title: betainc(1, 2, x) is 1 - (1 - x) ** 2
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [2]}
code:
  jax: |
    from jax.scipy import special

    def f(x):
        return special.betainc(1.0, 2.0, x)
known:
  - {backend: jax, versions: "<=0.12.2", check: finite, reason: gives NaN}
---
name: det_curvature_when_singular
title: det is a polynomial, so it has a second derivative everywhere
tags: [hunt]
inputs:
  a: {value: [[1, 0, 0, 0], [0, 2, 0, 0], [0, 0, 3, 0], [0, 0, 0, 0]], dtype: float64}
checks: [second_order]
code:
  jax: |
    from jax.numpy.linalg import det as f
known:
  - {backend: jax, versions: "<=0.12.2", check: second_order, reason: gives NaN}
---
name: hypot_curvature
title: hypot is as curved on the diagonal as beside it
tags: [hunt]
inputs:
  x: {value: [1]}
  y: {value: [1]}
checks: [second_order]
fuzz: false
code:
  jax: |
    from jax.numpy import hypot as f
known:
  - {backend: jax, versions: "<=0.11.2", check: second_order, reason: gives 0 for 0.354}
