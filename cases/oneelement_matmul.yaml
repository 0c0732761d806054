name: oneelement_matmul
title: A one-hot cotangent from the host meets a transposed matrix on the device
source: https://github.com/FluxML/Zygote.jl/issues/1005
description: >
  Taking one element of a result on the host is legal. Its gradient is a one-hot array, made on the
  host, which the backward pass multiplies by the transposed weights. In the report the copy to the
  host had no gradient of its own, so that array never crossed back.
tags: [thread, transfer]
fuzz: 32
dims:
  rows: 4
  columns: 4
inputs:
  w: {shape: [rows, columns]}
  x: {shape: [columns]}
code: |
  from gradharness import to_host

  def f(w, x):
      return to_host(w @ x)[0]
bugs:
  one_hot_stays_on_host:
    description: The copy to the host passes its cotangent on as it is.
    caught_by: device
    code: |
      from gradharness import custom_vjp

      to_host = custom_vjp(to_host)

      @to_host.backward
      def _(one_hot, y):
          return one_hot
---
name: oneelement_scaled
title: Element 0 of a host vector that was doubled on the device
source: https://github.com/FluxML/Zygote.jl/issues/1005
tags: [thread, transfer]
fuzz: 32
dims:
  n: 3
inputs:
  x: {value: [1, 2, 3], shape: [n], device: host}
code: |
  from gradharness import to_device, to_host

  def f(x):
      return to_host(2 * to_device(x))[0]
expect:
  value: 2
  grad: {x: [2, 0, 0]}
---
name: oneelement_squared
title: One element of a host matrix that was squared on the device
source: https://github.com/FluxML/Zygote.jl/issues/1005
tags: [thread, transfer]
fuzz: 32
dims:
  n: {default: 3, min: 2}
inputs:
  x: {value: [[1, 2, 3], [4, 5, 6], [7, 8, 9]], shape: [n, n], device: host}
code: |
  from gradharness import to_device, to_host

  def f(x):
      return to_host(to_device(x) @ to_device(x))[0, 1]
expect:
  value: 36
  grad: {x: [[2, 6, 8], [0, 2, 0], [0, 3, 0]]}
---
name: oneelement_round_trip
title: A product on the host, a product on the device, and a sum on the host again
source: https://github.com/FluxML/Zygote.jl/issues/1005
tags: [thread, transfer]
fuzz: 32
dims:
  n: 4
inputs:
  x: {shape: [n, n], device: host}
  on_host: {shape: [n, n], device: host}
  on_device: {shape: [n, n]}
code: |
  from gradharness import to_device, to_host

  def f(x, on_host, on_device):
      return xp.sum(xp.abs(to_host(on_device @ to_device(on_host @ x))))
---
name: oneelement_sum
title: The gradient of a sum taken on the host comes back to the device
source: https://github.com/FluxML/Zygote.jl/issues/1005
description: Nothing raises here, because the misplaced gradient meets no other array.
tags: [thread, transfer]
fuzz: 32
dims:
  n: 3
inputs:
  x: {value: [[1, 2, 3]], shape: [1, n]}
code: |
  from gradharness import to_host

  def total(x):
      return xp.sum(to_host(x))

  def f(x):
      return total(x)
expect:
  value: 6
  grad: {x: [[1, 1, 1]]}
bugs:
  sum_stays_on_host:
    description: The sum spreads its cotangent where it was computed, and leaves it there.
    caught_by: device
    code: |
      from gradharness import custom_vjp

      total = custom_vjp(total)

      @total.backward
      def _(g, x):
          return xp.broadcast_to(g, x.shape)
---
name: oneelement_sum_abs
title: The gradient of a sum of magnitudes taken on the host comes back to the device
source: https://github.com/FluxML/Zygote.jl/issues/1005
tags: [thread, transfer]
fuzz: 32
dims:
  n: 3
inputs:
  x: {value: [[1, 2, 3]], shape: [1, n]}
code: |
  from gradharness import to_host

  def total(x):
      return xp.sum(xp.abs(to_host(x)))

  def f(x):
      return total(x)
expect:
  value: 6
  grad: {x: [[1, 1, 1]]}
bugs:
  sum_stays_on_host:
    description: The signs are worked out on the host, and stay there.
    caught_by: device
    code: |
      from gradharness import custom_vjp

      total = custom_vjp(total)

      @total.backward
      def _(g, x):
          return g * xp.sign(to_host(x))
