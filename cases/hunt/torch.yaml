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
  - {backend: torch, versions: "<=2.14.1", check: second_order, reason: gives 0 for 0.5}
