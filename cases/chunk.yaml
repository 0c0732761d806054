name: chunk
title: A dense layer's output, split in two and added, is differentiable on the device
source: https://github.com/JuliaML/MLUtils.jl/issues/170
description: >
  Splitting gives a list of arrays, and unpacking that list is indexing too. In the report the rule
  for indexing met a list where it expected an array, and built the list's cotangent as one.
tags: [thread, containers]
fuzz: 32
dims:
  features: 3
  half: 4
  batch: 10
inputs:
  layer:
    struct: dataclass
    fields:
      weight: {shape: [2*half, features]}
      bias: {shape: [2*half, 1]}
  x: {shape: [features, batch]}
code: |
  from gradharness import custom_vjp

  def chunk(y, sizes):
      starts = [sum(sizes[:i]) for i in range(len(sizes))]
      return [y[start : start + size, :] for start, size in zip(starts, sizes)]

  @custom_vjp
  def item(parts, index):
      return parts[index]

  @item.backward
  def _(g, parts, index):
      return [g if i == index else None for i in range(len(parts))], None

  def f(layer, x):
      y = layer.weight @ x + layer.bias
      parts = chunk(y, [y.shape[0] // 2] * 2)
      return xp.sum(item(parts, 0) + item(parts, 1))
bugs:
  list_as_array:
    description: The backward pass of list indexing fills one row of an array of zeros.
    caught_by: structure
    code: |
      @item.backward
      def _(g, parts, index):
          return xp.stack([g if i == index else xp.zeros_like(g) for i in range(len(parts))]), None
---
name: chunk_list
title: Two slices, put in a list and taken out again
source: https://github.com/JuliaML/MLUtils.jl/issues/170
description: The thread's reduction, with no layer and no splitting function.
tags: [thread, containers]
fuzz: 32
dims:
  half: 4
inputs:
  x: {shape: [2*half]}
code: |
  def item(parts, index):
      return parts[index]

  def f(x):
      half = x.shape[0] // 2
      parts = [x[:half], x[half:]]
      return xp.sum(item(parts, 0) + item(parts, 1))
expect:
  grad: {x: [1, 1, 1, 1, 1, 1, 1, 1]}
bugs:
  list_as_array:
    description: The backward pass of list indexing fills one row of an array of zeros.
    caught_by: structure
    code: |
      from gradharness import custom_vjp

      item = custom_vjp(item)

      @item.backward
      def _(g, parts, index):
          return xp.stack([g if i == index else xp.zeros_like(g) for i in range(len(parts))]), None
---
name: chunk_plain_slices
title: The same layer cut with plain slices, which always worked
source: https://github.com/JuliaML/MLUtils.jl/issues/170
description: The control. If this fails as well, the list is not to blame.
tags: [thread, control]
fuzz: 32
dims:
  features: 3
  half: 4
  batch: 10
inputs:
  layer:
    struct: dataclass
    fields:
      weight: {shape: [2*half, features]}
      bias: {shape: [2*half, 1]}
  x: {shape: [features, batch]}
code: |
  def f(layer, x):
      y = layer.weight @ x + layer.bias
      half = y.shape[0] // 2
      return xp.sum(y[:half, :] + y[half:, :])
