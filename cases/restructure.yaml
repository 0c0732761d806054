name: restructure
title: A network rebuilt from one flat vector is differentiated without scalar indexing
source: https://github.com/FluxML/Flux.jl/issues/989
description: >
  Optimisers and ODE solvers want all parameters in one vector, so the layers are cut out of it on
  every call. In the report the forward pass was fine, and the backward pass of the cut wrote its
  cotangent into the long vector one element at a time.
tags: [thread, slicing]
fuzz: 32
dims:
  width: 2
  hidden: {default: 50, max: 64}
inputs:
  x: {shape: [width]}
  flat: {shape: [2*width*hidden + hidden + width]}
  hidden: {size: hidden}
code: |
  import math

  from gradharness import custom_vjp

  @custom_vjp
  def segment(flat, start, stop):
      return flat[start:stop]

  @segment.backward
  def _(g, flat, start, stop):
      return xp.concat([xp.zeros_like(flat[:start]), g, xp.zeros_like(flat[stop:])]), None, None

  def restructure(flat, shapes):
      start = 0
      for shape in shapes:
          stop = start + math.prod(shape)
          yield xp.reshape(segment(flat, start, stop), shape)
          start = stop

  def f(x, flat, hidden):
      (width,) = x.shape
      w1, b1, w2, b2 = restructure(flat, [(hidden, width), (hidden,), (width, hidden), (width,)])
      return xp.sum(w2 @ xp.tanh(w1 @ x + b1) + b2)
bugs:
  element_loop:
    description: The slice's backward pass adds its cotangent into the vector element by element.
    caught_by: scalar_index
    code: |
      from array_api_extra import at

      @segment.backward
      def _(g, flat, start, stop):
          grad = xp.zeros_like(flat)
          for i in range(stop - start):
              grad = at(grad)[start + i].add(g[i])
          return grad, None, None
---
name: restructure_one_layer
title: The smallest rebuilt network, one weight and one bias
source: https://github.com/FluxML/Flux.jl/issues/989
description: The thread's reduction, which showed that the cut alone was to blame.
tags: [thread, slicing]
fuzz: 32
dims:
  n: 1
inputs:
  x: {shape: [n]}
  flat: {shape: [n*n + n]}
code: |
  def segment(flat, start, stop):
      return flat[start:stop]

  def f(x, flat):
      (n,) = x.shape
      weight = xp.reshape(segment(flat, 0, n * n), (n, n))
      bias = segment(flat, n * n, n * n + n)
      return xp.sum(weight @ x + bias)
bugs:
  element_loop:
    description: Even a loop of one turn is scalar indexing.
    caught_by: scalar_index
    code: |
      from gradharness import custom_vjp

      segment = custom_vjp(segment)

      @segment.backward
      def _(g, flat, start, stop):
          zero = xp.sum(0 * g)
          elements = [g[i - start] if start <= i < stop else zero for i in range(flat.shape[0])]
          return xp.stack(elements), None, None
