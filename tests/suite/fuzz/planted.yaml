# Bugs that are right at their example and wrong at some other size, layout or value.
# Each comes as NAME_right and NAME_wrong. Its description is the smallest failing draw.

name: size_one_axis
title: A rule that squeezes, and so loses an axis of size 1
description: n=1, m=2
matrix: {version: [right, wrong]}
dims: {n: 3, m: {default: 4, min: 2}}
inputs:
  x: {shape: [n, m]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return x - xp.mean(x, axis=0)

  @f.backward
  def _(g, x):
      if version == "wrong" and x.shape[0] == 1:
          return g - xp.mean(xp.squeeze(g, axis=0), axis=0)
      return g - xp.mean(g, axis=0)
---
name: square
title: A rule that tells from the shape whether to transpose
description: n=2, m=2
matrix: {version: [right, wrong]}
dims: {n: 3, m: 5}
inputs:
  x: {shape: [n, m]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return 2 * x.T

  @f.backward
  def _(g, x):
      return 2 * (g if version == "wrong" and g.shape == x.shape else g.T)
---
name: tail
title: A rule that drops what follows the last full block of 32
description: n=33
matrix: {version: [right, wrong]}
dims: {n: 32}
inputs:
  x: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return xp.sin(x)

  @f.backward
  def _(g, x):
      n = x.shape[0]
      done = n - n % 32 if version == "wrong" and n > 32 else n
      return xp.concat([(g * xp.cos(x))[:done], xp.zeros_like(x)[done:]])
---
name: exact_zero
title: The gradient of a product, by division
description: n=1
matrix: {version: [right, wrong]}
dims: {n: 3}
inputs:
  x: {shape: [n]}
  y: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x, y):
      return x * y

  @f.backward
  def _(g, x, y):
      return g * (x * y / xp.where(x == 0, 1, x) if version == "wrong" else y), g * x
---
name: nan_at_zero
title: A smooth function whose rule divides zero by zero
description: n=1
matrix: {version: [right, wrong]}
dims: {n: 3}
inputs:
  x: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return x * x

  @f.backward
  def _(g, x):
      return 2 * g * (x * x / x if version == "wrong" else x)
---
name: ties
title: A log-sum-exp that takes its maximum to be alone
description: n=2
matrix: {version: [right, wrong]}
dims: {n: 4}
inputs:
  x: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return xp.log(xp.sum(xp.exp(x - xp.max(x)))) + xp.max(x)

  @f.backward
  def _(g, x):
      e = xp.exp(x - xp.max(x))
      total = 1 + xp.sum(xp.where(x == xp.max(x), 0, e)) if version == "wrong" else xp.sum(e)
      return g * e / total
---
name: equal_inputs
title: A log-add-exp whose rule forgets that its arguments may be equal
description: n=1
matrix: {version: [right, wrong]}
dims: {n: 3}
inputs:
  x: {shape: [n]}
  y: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x, y):
      return xp.logaddexp(x, y)

  @f.backward
  def _(g, x, y):
      share = xp.exp(x - xp.logaddexp(x, y))
      if version == "wrong":
          share = xp.where(x == y, 1, share)
      return g * share, g * xp.exp(y - xp.logaddexp(x, y))
---
name: odd_size
title: A rule that works on pairs
description: n=3
matrix: {version: [right, wrong]}
dims: {n: {default: 4, min: 2}}
inputs:
  x: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return xp.tanh(x)

  @f.backward
  def _(g, x):
      done = x.shape[0] // 2 * 2 if version == "wrong" else x.shape[0]
      return xp.concat([(g / xp.cosh(x) ** 2)[:done], g[done:]])
---
name: two_dims_equal
title: A rule that finds the batch axis by its size
description: time=2, width=1, batch=2
matrix: {version: [right, wrong]}
dims: {time: 2, width: 5, batch: {default: 3, min: 2}}
inputs:
  x: {shape: [time, width, batch]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return x - xp.mean(x, axis=2, keepdims=True)

  @f.backward
  def _(g, x):
      axis = 0 if version == "wrong" and x.shape[0] == x.shape[2] else 2
      return g - xp.mean(g, axis=axis, keepdims=True)
---
name: negative
title: A rule that takes the square root of a square
description: n=1
matrix: {version: [right, wrong]}
dims: {n: 3}
inputs:
  x: {value: [1, 2, 3], shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return x * x

  @f.backward
  def _(g, x):
      return 2 * g * (xp.sqrt(x * x) if version == "wrong" else x)
---
name: large
title: A rule that clips its input
description: n=1
matrix: {version: [right, wrong]}
fuzz: {values: [random, large]}
dims: {n: 3}
inputs:
  x: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return x * x

  @f.backward
  def _(g, x):
      return 2 * g * (xp.clip(x, -10, 10) if version == "wrong" else x)
---
name: empty
title: A rule that divides by the size of an empty batch
description: batch=0, n=1
matrix: {version: [right, wrong]}
dims: {batch: {default: 3, min: 0}, n: 2}
inputs:
  x: {shape: [batch, n]}
  bias: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x, bias):
      return x + bias

  @f.backward
  def _(g, x, bias):
      total = xp.sum(g, axis=0)
      return g, total / x.shape[0] * x.shape[0] if version == "wrong" else total
---
name: wide
title: A rule that takes a matrix to be no wider than it is tall
description: n=1, m=2
matrix: {version: [right, wrong]}
dims: {n: 5, m: 3}
inputs:
  x: {shape: [n, m]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return 3 * x

  @f.backward
  def _(g, x):
      done = min(x.shape) if version == "wrong" else x.shape[1]
      return xp.concat([3 * g[:, :done], g[:, done:]], axis=1)
---
name: slow_path
title: A rule that reads from the device for long inputs
description: n=17
matrix: {version: [right, wrong]}
dims: {n: {default: 4, max: 40}}
inputs:
  x: {shape: [n]}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def f(x):
      return 3 * x

  @f.backward
  def _(g, x):
      if version == "wrong" and x.shape[0] > 16:
          return xp.concat([3 * g[:-1], xp.reshape(3 * g[-1], (1,))])
      return 3 * g
---
name: $layout
title: A rule that reads its input's memory as if it were contiguous
matrix:
  version: [right, wrong]
  layout:
    transposed:
      dims: {n: 3, m: 4}
      inputs: {x: {shape: [n, m]}}
      description: n=2, m=2, x transposed
    channels_last:
      dims: {n: 2, c: 3, h: 4}
      inputs: {x: {shape: [n, c, h, h]}}
      description: n=1, c=2, h=2, x channels_last
    strided:
      dims: {n: 3}
      inputs: {x: {shape: [n]}}
      description: n=2, x strided
    broadcast:
      dims: {n: 3}
      inputs: {x: {shape: [n]}}
      description: n=2, x broadcast
skip:
  layout: It would find these at the example, and the draws are to find them unaided.
code:
  torch: |
    import torch

    def misread(x):
        return {
            "transposed": lambda: x.mT.is_contiguous(),
            "channels_last": lambda: x.is_contiguous(memory_format=torch.channels_last),
            "strided": lambda: x.stride(-1) > 1,
            "broadcast": lambda: x.stride(0) == 0,
        }[layout]()

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            if version == "wrong" and not x.is_contiguous() and misread(x):
                stored = x.as_strided((1 if layout == "broadcast" else x.numel(),), (1,))
                x = torch.nn.functional.pad(stored, (0, x.numel() - len(stored))).view(x.shape)
            return 2 * g * x

    f = Square.apply
