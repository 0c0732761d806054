name: programs_torch_32c17c05
title: Each gradient of a generated program mirrors its input
backends: [numpy, torch]
seed: 0
fuzz: false
inputs:
  s:
    struct: namedtuple
    fields:
      x0: {shape: [1, 2], layout: transposed}
code: |
  import dataclasses
  from gradharness import custom_vjp, to_device, to_host

  @dataclasses.dataclass
  class Pair:
      a: object
      b: object

  @custom_vjp
  def through_rule(tree):
      return tree

  @through_rule.backward
  def _(g, tree):
      return g

  def f(s):
      x0 = s.x0
      v0 = -x0
      v1 = xp.concat([v0, x0], axis=0)
      v2 = v1[0:2:2, :]
      v3 = v2[1:1:2, :]
      v4 = to_host(v2)
      v5 = xp.stack([v4, to_host(v0)])
      s6 = to_device(Pair([v3], dict(b=v0)))
      v6 = s6.a[0]
      v7 = s6.b['b']
      s9 = through_rule([v4[:, 0:2], v4[:, 2:2]])
      v8 = s9[0]
      v9 = s9[1]
      return v9, v5
