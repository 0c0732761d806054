# What benchmarks/field/hunt.py found in torch, each at its smallest input.
name: xlogy_of_zeros
title: xlogy(0, y) is 0 for every y, and so is its gradient
tags: [hunt]
inputs:
  y: {value: [0]}
expect:
  grad: {y: [0]}
code:
  torch: |
    import torch

    def f(y):
        return torch.xlogy(torch.zeros_like(y), y)
known:
  - {backend: torch, versions: "<=2.16.0", check: finite, reason: gives NaN}
---
name: matrix_exp_of_scaled_loss
title: The gradient of matrix_exp is in proportion to its cotangent
tags: [hunt]
inputs:
  a: {value: [[1, 2, 3], [4, 5, 6], [7, 8, 9]]}
code:
  torch: |
    from torch import matrix_exp as f
known:
  - {backend: torch, versions: "<=2.16.0", check: linearity, reason: the cotangent enters the matrix whose exponential is taken}
---
name: matrix_exp_in_bfloat16
title: matrix_exp in 16 bits is near that in float32
tags: [hunt]
inputs:
  a: {value: [[1, 2], [3, 4]], dtype: bfloat16}
code:
  torch: |
    from torch import matrix_exp as f
known:
  - {backend: torch, versions: "<=2.16.0", check: [value, gradient, finite], reason: gives infinities for 52 to 165}
---
name: as_strided_scatter_keeps_the_rest
title: The elements that as_strided_scatter leaves pass their gradient
tags: [hunt]
inputs:
  x: {value: [1, 2, 3]}
expect:
  grad: {x: [0, 1, 1]}
code:
  torch: |
    def f(x):
        x = x.contiguous().clone()
        return x.as_strided_scatter(x.new_zeros(1), (1,), (1,))
known:
  - {backend: torch, versions: "<=2.16.0", check: [gradient, layout], reason: "gives [1, 0, 0]"}
---
name: max_pool3d_of_one_volume
title: max_pool3d without a batch takes a cotangent of any layout
tags: [hunt]
inputs:
  x: {shape: [2, 4, 4, 4]}
fuzz: false
code:
  torch: |
    from torch.nn.functional import max_pool3d

    def f(x):
        return max_pool3d(x, 2)
known:
  - {backend: torch, device: [cpu, sim], versions: "<=2.16.0", check: layout, reason: the host's kernel raises for channels_last}
---
name: max_unpool_transposed_indices
title: max_unpool2d differentiates the indices that its forward pass took
tags: [hunt]
inputs:
  x: {shape: [1, 1, 2, 2]}
  at: {value: [[[[0, 2], [8, 10]]]], dtype: int64, layout: transposed}
fuzz: false
code:
  torch: |
    from torch.nn.functional import max_unpool2d

    def f(x, at):
        return max_unpool2d(x, at, 2)
known:
  - {backend: torch, versions: "<=2.16.0", check: error, reason: the backward pass takes a view of them}
---
name: channel_shuffle_transposed_cotangent
title: channel_shuffle has a gradient if its output is transposed afterwards
tags: [hunt]
inputs:
  x: {shape: [1, 4, 2, 3]}
fuzz: false
code:
  torch: |
    from torch.nn.functional import channel_shuffle

    def f(x):
        return channel_shuffle(x, 2)
known:
  - {backend: torch, device: cuda, versions: "<=2.11.0", check: layout, reason: the backward pass takes a view of the cotangent}
---
name: renorm_of_complex_maximum
title: renorm in the maximum norm has a gradient for a complex row
tags: [hunt]
inputs:
  z: {value: [["0.1+0.7j", 0.1]]}
code:
  torch: |
    def f(z):
        return z.renorm(float("inf"), 0, 0.5)
known:
  - {backend: torch, versions: "<=2.16.0", check: [finite, gradient], reason: gives NaN}
---
name: nll_loss_channels_last
title: nll_loss over an image differentiates a channels_last input
tags: [hunt]
inputs:
  x: {shape: [2, 3, 2, 2]}
  labels: {shape: [2, 2, 2], dtype: int64, range: [0, 3]}
fuzz: false
code:
  torch: |
    from torch.nn.functional import nll_loss

    def f(x, labels):
        return nll_loss(x, labels)
known:
  - {backend: torch, versions: "<=2.16.0", check: layout, reason: the backward pass raises}
---
name: pow_mixed_curvature
title: At y = 0, the derivative of x ** y by x and then by y is 1 / x
tags: [hunt]
inputs:
  x: {value: [2], dtype: float64}
  y: {value: [0], dtype: float64}
checks: [second_order]
code:
  torch: |
    def f(x, y):
        return x**y
known:
  - {backend: torch, versions: "<=2.16.0", check: second_order, reason: gives 0 for 0.5}
---
name: scatter_reduce_without_self
title: An element that scatter_reduce leaves out takes no share of the gradient
tags: [hunt]
inputs:
  x: {value: [1], dtype: float64}
  at: {value: [0], dtype: int64}
expect:
  grad: {x: [1]}
code:
  torch: |
    def f(x, at):
        return x.new_ones(1).scatter_reduce(0, at, x, "amin", include_self=False)
known:
  - {backend: torch, versions: "<=2.16.0", check: gradient, reason: gives 0.5}
---
name: segment_reduce_of_ties
title: Tied maxima of a segment share a negative cotangent too
tags: [hunt]
inputs:
  x: {value: [1, 1], dtype: float64}
  lengths: {value: [2], dtype: int64}
allow: {host_read: any, transfer: any}
expect:
  grad: {x: [-0.5, -0.5]}
code:
  torch: |
    import torch

    def f(x, lengths):
        return -torch.segment_reduce(x, "max", lengths=lengths, unsafe=True)
known:
  - {backend: torch, versions: "<=2.16.0", check: gradient, reason: gives -1 to each}
---
name: cosine_similarity_of_short_vector
title: Below eps the norm is constant, and so passes no gradient
tags: [hunt]
inputs:
  x: {value: [1.0e-9, 0], dtype: float64}
expect:
  grad: {x: [70710678.1, 70710678.1]}
code:
  torch: |
    from torch.nn.functional import cosine_similarity

    def f(x):
        return cosine_similarity(x, x.new_ones(2), 0)
known:
  - {backend: torch, versions: "<=2.16.0", check: gradient, reason: differentiates the norm that it has clamped}
---
name: log_ndtr_far_left
title: Far to the left, the slope of log_ndtr is about -x
tags: [hunt]
inputs:
  x: {value: [-10000]}
expect:
  grad: {x: [10000]}
code:
  torch: |
    from torch.special import log_ndtr as f
known:
  - {backend: torch, versions: "<=2.16.0", check: gradient, reason: subtracts two terms of 5e7 in an exponent}
---
name: laplace_cdf_at_its_centre
title: The slope of the cdf is the density
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
expect:
  grad: {x: [0.5]}
code:
  torch: |
    from torch.distributions import Laplace

    def f(x):
        return Laplace(x.new_zeros(()), x.new_ones(()), validate_args=False).cdf(x)
known:
  - {backend: torch, versions: "<=2.16.0", check: gradient, reason: gives 0}
---
name: logaddexp_of_nothing
title: A sum of no probabilities passes no gradient
tags: [hunt]
inputs:
  x: {value: [0.5], dtype: float64}
expect:
  grad: {x: [1]}
code:
  torch: |
    from torch import inf, logaddexp

    def f(x):
        return logaddexp(logaddexp(x - inf, x - inf), x)
known:
  - {backend: torch, versions: "<=2.16.0", check: finite, reason: gives NaN}
---
name: von_mises_nearly_uniform
title: At a tiny concentration, the slope of log_prob is cos(x - loc)
tags: [hunt]
inputs:
  k: {value: [1.0e-6]}
expect:
  grad: {k: [1]}
code:
  torch: |
    from torch.distributions import VonMises

    def f(k):
        return VonMises(k.new_zeros(()), k, validate_args=False).log_prob(k.new_zeros(()))
known:
  - {backend: torch, versions: "<=2.16.0", check: finite, reason: the unused series for large values overflows}
---
name: dist_of_complex_and_real
title: dist differentiates the real one of a mixed pair
tags: [hunt]
inputs:
  z: {value: ["1+2j"]}
  x: {value: [0.5]}
code:
  torch: |
    def f(z, x):
        return z.dist(x)
known:
  - {backend: torch, versions: "<=2.16.0", check: error, reason: the backward pass gives it a complex gradient}
---
name: diagonal_scatter_of_real
title: diagonal_scatter differentiates a real diagonal of a complex matrix
tags: [hunt]
inputs:
  z: {value: [["1+2j"]]}
  x: {value: [0.5]}
code:
  torch: |
    def f(z, x):
        return z.diagonal_scatter(x)
known:
  - {backend: torch, versions: "<=2.16.0", check: error, reason: the backward pass gives it a complex gradient}
---
name: binomial_curvature
title: At even odds, the curvature of log_prob is -n / 4
tags: [hunt]
inputs:
  x: {value: [0], dtype: float64}
checks: [second_order]
code:
  torch: |
    from torch.distributions import Binomial

    def f(x):
        return Binomial(x.new_full((), 3), logits=x, validate_args=False).log_prob(x.new_ones(()))
known:
  - {backend: torch, versions: "<=2.16.0", check: second_order, reason: gives 0 for -0.75}
---
name: weight_norm_curvature
title: The norm that weight_norm saves depends on the direction
tags: [hunt]
inputs:
  v: {shape: [6, 2], dtype: float64}
  g: {shape: [6, 1], dtype: float64}
fuzz: false
checks: [second_order]
code:
  torch: |
    import torch

    def f(v, g):
        return torch._weight_norm(v, g, 0)  # what nn.utils.weight_norm calls
known:
  - {backend: torch, versions: "<=2.16.0", check: second_order, reason: takes it for a constant}
---
name: entropy_of_masked_logits
title: The entropy of a Categorical has a gradient when an action is masked out
description: The logit is clamped to the dtype's least value, which overflows for a cotangent above 1.
tags: [hunt]
inputs:
  x: {value: [0.3, -0.8, 1.1]}
  hidden: {value: [false, false, true], dtype: bool}
fuzz: false
code:
  torch: |
    from torch.distributions import Categorical

    def f(x, hidden):
        logits = x.masked_fill(hidden, -float("inf"))
        return 2 * Categorical(logits=logits, validate_args=False).entropy()
known:
  - {backend: torch, versions: "<=2.16.0", check: [finite, gradient], reason: gives NaN}
---
name: cumprod_curvature
title: cumprod is a polynomial, so its tangent has a derivative at a zero too
tags: [hunt]
inputs:
  x: {value: [-1, 1, 0], dtype: float64}
checks: [forward_mode, second_order]
fuzz: false
allow: {host_read: any}
code:
  torch: |
    def f(x):
        return x.cumprod(0)
known:
  - {backend: torch, versions: "<=2.16.0", check: second_order, match: over forward, reason: gives NaN or 0}
