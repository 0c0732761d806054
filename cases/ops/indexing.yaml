name: index_$key
title: "Basic indexing: $key"
tags: [ops, indexing]
matrix:
  key:
    integer: {code: "f = lambda x: (x[1], x[:, -1], x[0, 2])"}
    slice: {code: "f = lambda x: (x[1:], x[:, :-1, 1:3], x[:, :, 2:2])"}
    step: {code: "f = lambda x: x[:, ::2, 1::3]"}
    negative_step:
      code: "f = lambda x: x[:, :, ::-1]"
      known:
        - {backend: torch, versions: "<=2.16.0", check: error, reason: a step must be positive}
    ellipsis_and_new_axis: {code: "f = lambda x: (x[..., 1:], x[None, 0, ..., None])"}
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [2, 3, n]}
overrides: {torch: {checks: [forward_mode]}}
fuzz: {examples: 8, checks: []}
---
name: $op
title: "Gathering, with indices that repeat: $op"
tags: [ops, indexing]
matrix:
  op:
    index_array: {code: "f = lambda x, i: (x[i], x[i - x.shape[0]])"}
    index_array_and_slice: {code: "f = lambda x, i: (x[i, 1:], x.T[:, i], x[i, 0])"}
    index_two_arrays: {code: "f = lambda x, i: (x[i, i % 3], x[i[:, None], i % 3])"}
    take: {code: "f = lambda x, i: (xp.take(x, i, axis=0), xp.take(x.T, i - x.shape[0], axis=-1))"}
    take_along_axis:
      inputs: {i: {shape: [k, 3]}}
      code: "f = lambda x, i: (xp.take_along_axis(x, i, axis=0), xp.take_along_axis(x.T, i.T))"
dims: {n: 4, k: {default: 6, min: 0}}
inputs:
  x: {shape: [n, 3]}
  i: {shape: [k], dtype: int64, range: [0, n]}
overrides: {torch: {checks: [forward_mode]}}
fuzz: {examples: 12, checks: []}
---
name: $op
title: "A result whose size depends on the data: $op"
description: The size has to be read from the device, in each pass at most once.
tags: [ops, indexing]
matrix:
  op:
    index_mask: {inputs: {i: {shape: [n, 3], dtype: bool}}, code: "f = lambda x, i: x[i]"}
    index_row_mask: {inputs: {i: {shape: [n], dtype: bool}}, code: "f = lambda x, i: x[i]"}
    repeat_counts:
      inputs: {i: {shape: [n], dtype: int64, range: [0, 3]}}
      code: "f = lambda x, i: xp.repeat(x, i, axis=0)"
dims: {n: 4}
inputs:
  x: {shape: [n, 3]}
allow: {host_read: 2}
fuzz: 4
---
# `at` writes in place where it can, so each update is made to a fresh array.
name: at_${update}
title: array_api_extra.at(x)[key].$update(y), for a slice and for a row
tags: [ops, indexing]
matrix:
  update:
    - set
    - add
    - subtract
    - multiply
    - divide
    - power:
        inputs: {x: {range: [0, 4]}}
        known:
          - &overwrites {backend: torch, versions: "<=2.16.0", check: error,
             reason: the update overwrites what its backward pass needs}
          - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: finite, match: where the input is 0,
             reason: the gradient of x ** 0.0 at 0 is NaN}
    - min: {known: [*overwrites]}
    - max: {known: [*overwrites]}
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
  y: {shape: [2, n]}
code: |
  from array_api_extra import at

  def updated(x, key, y):
      return getattr(at(2 * x)[key], update)(y)

  def f(x, y):
      return updated(x, slice(1, None), y), updated(x, 0, y[1])
fuzz: 8
---
name: at_${update}_indices
title: array_api_extra.at(x)[indices].$update(y)
description: The indices are distinct, since the libraries disagree on what a repeated one means.
tags: [ops, indexing]
matrix:
  update:
    - set
    - add
    - multiply:
        known:
          - {backend: jax, versions: "<=0.12.2", check: error,
             reason: there is no gradient unless the indices are declared unique}
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
  y: {shape: [2, n]}
  i: {value: [2, 0], dtype: int64}
code: |
  from array_api_extra import at

  def f(x, y, i):
      return getattr(at(2 * x)[i], update)(y)
fuzz: 8
---
name: at_mask
title: array_api_extra.at(x)[mask].set(number)
tags: [ops, indexing]
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  x: {shape: [3, n]}
  mask: {shape: [3, n], dtype: bool}
code: |
  from array_api_extra import at

  def f(x, mask):
      return at(2 * x)[mask].set(0.5)
fuzz: 8
known:
  - {backend: cupy, versions: "<=14.2.0", check: host_read, reason: the mask's count is read}
  - {backend: numpy, device: sim, check: host_read, reason: the simulated device does as CuPy does}
