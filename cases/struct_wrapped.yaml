name: struct_wrapped
title: The gradient of a struct's field stays on that field's device
source: https://github.com/FluxML/Zygote.jl/issues/1095
description: >
  The reporter saw a gradient that seemed to have moved to the host. It had not: a struct prints the
  same wherever its fields are. So every leaf's device is shown, here and in every failure.
tags: [thread, containers]
fuzz: 32
dims:
  n: 1
inputs:
  s:
    struct: dataclass
    fields:
      x: {value: [1], shape: [n]}
code: |
  def total(s):
      return xp.sum(s.x)

  def f(s):
      return total(s)
expect:
  value: 1
  grad: {s.x: [1]}
bugs:
  leaf_on_host:
    description: The struct's gradient is put together on the host.
    caught_by: device
    code: |
      from dataclasses import replace

      from gradharness import custom_vjp, to_host

      total = custom_vjp(total)

      @total.backward
      def _(g, s):
          return replace(s, x=to_host(g * xp.ones_like(s.x)))
---
name: struct_wrapped_nested
title: In a nested struct, each leaf's gradient is where that leaf is, used or not
source: https://github.com/FluxML/Zygote.jl/issues/1095
tags: [thread, containers]
fuzz: 32
dims:
  n: 2
inputs:
  s:
    struct: dataclass
    fields:
      inner:
        struct: namedtuple
        fields:
          x: {value: [1, 2], shape: [n]}
          unused: {shape: [n]}
      on_host: {value: [3, 4], shape: [n], device: host}
code: |
  from gradharness import to_device

  def total(inner):
      return xp.sum(inner.x)

  def f(s):
      return total(s.inner) + to_device(xp.sum(s.on_host))
expect:
  value: 10
  grad: {s.inner.x: [1, 1], s.inner.unused: [0, 0], s.on_host: [1, 1]}
bugs:
  unused_leaf_on_host:
    description: The zeros for the leaf that is not used are made on the host.
    caught_by: device
    code: |
      from gradharness import custom_vjp, to_host

      total = custom_vjp(total)

      @total.backward
      def _(g, inner):
          return inner._replace(x=g * xp.ones_like(inner.x), unused=to_host(0 * inner.unused))
