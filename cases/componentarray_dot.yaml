name: componentarray_dot
title: The gradient of dot(x, x) for a vector with named parts is 2x, in the same wrapper
source: https://github.com/SciML/ComponentArrays.jl/issues/236
description: >
  The wrapper is used twice, so it gets two cotangents, which must be added. In the report the
  addition did not know the wrapper, and fell back on a loop over its elements.
tags: [thread, containers]
fuzz: 32
dims:
  weights: 3
  biases: 1
inputs:
  x:
    struct: ComponentVector
    fields:
      data: {value: [1, 1, 1, 1], shape: [weights + biases]}
      sizes:
        struct: dict
        fields:
          weight: {size: weights}
          bias: {size: biases}
code: |
  from gradharness import custom_vjp

  class ComponentVector:
      """One flat vector, whose stretches have names."""

      def __init__(self, data, sizes):
          self.data = data
          self.sizes = sizes

  def add(a, b):
      return ComponentVector(a.data + b.data, a.sizes)

  @custom_vjp
  def twice(x):
      return x, x

  @twice.backward
  def _(cotangents, x):
      return add(*cotangents)

  def dot(a, b):
      return xp.sum(a.data * b.data)

  def f(x):
      return dot(*twice(x))
expect:
  value: 4
  grad: {x.data: [2, 2, 2, 2]}
bugs:
  elementwise_accumulation:
    description: The two cotangents are added element by element.
    caught_by: scalar_index
    code: |
      def add(a, b):
          sums = [a.data[i] + b.data[i] for i in range(a.data.shape[0])]
          return ComponentVector(xp.stack(sums), a.sizes)
  wrapper_lost:
    description: The sum of the cotangents comes back as a bare vector, without its names.
    caught_by: structure
    code: |
      def add(a, b):
          return a.data + b.data
---
name: componentarray_dot_plain
title: The gradient of dot(x, x) for a plain vector, which always worked
source: https://github.com/SciML/ComponentArrays.jl/issues/236
description: The control. If this fails as well, the wrapper is not to blame.
tags: [thread, control]
fuzz: 32
dims:
  n: 4
inputs:
  x: {value: [1, 1, 1, 1], shape: [n]}
code: |
  def f(x):
      return x @ x
expect:
  value: 4
  grad: {x: [2, 2, 2, 2]}
