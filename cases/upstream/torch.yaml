name: ldexp_negative_exponent
title: The gradient of ldexp(x, k) is 2 ** k, for a negative k too
source: https://github.com/pytorch/pytorch/issues/186556
description: The power is taken in integers, where 2 ** -3 is 0.
tags: [upstream, wrong-gradient]
inputs:
  x: {value: [1, 1, 1], dtype: float64}
  k: {value: [-3, 0, 2], dtype: int32}
code:
  torch: |
    from torch import ldexp as f
expect:
  grad: {x: [0.125, 1, 4]}
known:
  - {backend: torch, versions: "<=2.13.0", check: gradient, reason: "gives [0, 1, 4]"}
---
name: det_singular
title: The gradient of det at a singular matrix is its matrix of cofactors
source: https://github.com/pytorch/pytorch/issues/104675
description: >
  A determinant is a polynomial, and as smooth where it is zero as anywhere else. The entries are
  powers of two, so elimination is exact on every processor. With the report's [[1, 2], [3, 6]] some
  leave a determinant of 3e-16, at which torch is right.
tags: [upstream, wrong-gradient]
inputs:
  a: {value: [[1, 2], [4, 8]], dtype: float64}
code: |
  def f(a):
      return xp.linalg.det(a)
expect:
  grad: {a: [[8, -4], [-2, 1]]}
known:
  - {backend: torch, versions: "<=2.16.0", check: gradient, reason: gives zeros}
---
name: ctc_loss_log_probabilities
title: The gradient of ctc_loss is with respect to the log-probabilities that it was given
source: https://github.com/pytorch/pytorch/issues/52241
description: >
  With one step and one label the loss is minus that label's entry. torch returns the gradient with
  respect to the logits of a log_softmax that it takes to have come before.
tags: [upstream, wrong-gradient]
inputs:
  p: {value: [[[-1.6094379124341003, -1.2039728043259361, -0.6931471805599453]]], dtype: float64}
  target: {value: [[2]], dtype: int64}
code:
  torch: |
    from torch.nn.functional import ctc_loss

    def f(p, target):
        return ctc_loss(p, target, [1], [1], reduction="sum")
expect:
  value: 0.6931471805599453
  grad: {p: [[[0, 0, -1]]]}
known:
  - {backend: torch, versions: "<=2.16.0", check: gradient, reason: "gives [0.2, 0.3, -0.5]"}
  - {backend: torch, device: [sim, cuda], versions: "<=2.16.0", check: transfer,
     reason: the lengths are copied to the device on every call}
---
name: embedding_bag_frequency
title: scale_grad_by_freq divides each row's gradient by how often that row was used
source: https://github.com/pytorch/pytorch/issues/190063
description: >
  The option asks for something other than the derivative, so `expect` says what is right. The last
  row is divided by the count of the first.
tags: [upstream, wrong-gradient]
inputs:
  table: {value: [[1], [2], [3]], dtype: float64}
  bag: {value: [[0, 0, 0, 0, 2]], dtype: int64}
code:
  torch: |
    from torch.nn.functional import embedding_bag

    def f(table, bag):
        return embedding_bag(bag, table, mode="sum", scale_grad_by_freq=True)
expect:
  grad: {table: [[1], [0], [1]]}
known:
  - {backend: torch, versions: "<=2.13.0", check: gradient,
     reason: "the host's kernel gives [1, 0, 0.25]"}
---
name: avg_pool_channels_last
title: The gradient of a padded avg_pool2d is the same in channels_last as in contiguous memory
source: https://github.com/pytorch/pytorch/issues/188344
tags: [upstream, wrong-gradient]
inputs:
  x: {shape: [2, 4, 7, 7], dtype: float64, layout: channels_last}
code:
  torch: |
    from torch.nn.functional import avg_pool2d

    def f(x):
        return avg_pool2d(x, kernel_size=3, stride=2, padding=1)
fuzz: false
known:
  - {backend: torch, device: cuda, versions: "<=2.11.0", check: [gradient, layout],
     reason: the channels_last kernel gives another gradient than the contiguous one}
---
name: scalar_tangent_dtype
title: A 0-d float32 array times a Python number has a float32 tangent
source: https://github.com/pytorch/pytorch/issues/160513
tags: [upstream, forward-mode]
inputs:
  x: {value: 2}
code: |
  def f(x):
      return x * 1.5
checks: [forward_mode]
expect:
  grad: {x: 1.5}
known:
  - {backend: torch, versions: "<=2.16.0", check: forward_mode, reason: the tangent is float64}
---
name: cholesky_inverse_tangent
title: Forward and reverse mode agree on cholesky_inverse
source: https://github.com/pytorch/pytorch/issues/196682
description: Along the last entry of the factor, the derivative of the sum is -1.125.
tags: [upstream, forward-mode]
inputs:
  factor: {value: [[2, 0], [0.5, 1]], dtype: float64, domain: lower}
code:
  torch: |
    import torch

    def f(factor):
        return torch.cholesky_inverse(factor).sum()
checks: [forward_mode]
known:
  - {backend: torch, versions: "<=2.16.0", check: forward_mode, reason: gives -0.5625 for -1.125}
---
name: sinc_curvature
title: The second derivative of sinc at 0 is -pi ** 2 / 3
source: https://github.com/pytorch/pytorch/issues/196703
tags: [upstream, second-order]
backends: [torch, jax]
inputs:
  x: {value: [0], dtype: float64}
code: |
  def f(x):
      return xp.sinc(x)
checks: [second_order]
expect:
  grad: {x: [0]}
known:
  - {backend: torch, versions: "<=2.16.0", check: second_order, reason: gives NaN}
---
name: layer_norm_curvature
title: The second derivative of layer_norm does not depend on the mode of the first
source: https://github.com/pytorch/pytorch/issues/196700
description: It is 0.30231 here. Only a first derivative taken in forward mode leads to another.
tags: [upstream, second-order]
inputs:
  t: {value: [0.5], dtype: float64}
  rest: {value: [1, 3], dtype: float64, grad: false}
code:
  torch: |
    import torch

    def f(t, rest):
        return torch.nn.functional.layer_norm(torch.cat([t, rest]), [3])[:1]
checks: [forward_mode, second_order]
known:
  - {backend: torch, versions: "<=2.16.0", check: second_order, reason: gives 0.44086 for 0.30231}
---
name: avg_pool_ceil_mode_compiled
title: Compiled, the last window of avg_pool1d with ceil_mode is still divided by its own length
source: https://github.com/pytorch/pytorch/issues/198119
tags: [upstream, compiled]
inputs:
  x: {value: [[1, 1, 1, 1, 1]], dtype: float64}
code:
  torch: |
    from torch.nn.functional import avg_pool1d

    def f(x):
        return avg_pool1d(x, kernel_size=2, stride=2, ceil_mode=True)
checks: [compiled]
expect:
  grad: {x: [[0.5, 0.5, 0.5, 0.5, 1]]}
slow: true
timeout: 600
known:
  - {backend: torch, versions: "<=2.16.0", check: compiled, reason: the last entry is 0.5 for 1}
