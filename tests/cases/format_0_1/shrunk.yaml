name: tail_numpy_shrunk
title: The rule is wrong in the last of more than two rows
description: The smallest draw of tail that fails `gradient` on numpy.
backends: [numpy]
fuzz: false
seed: 0
dims:
  n: 3
  m: {default: 3, min: 3}
inputs:
  p:
    struct: namedtuple
    fields:
      x:
        shape: [n, m]
        value:
          - [-0.49, -1.59, -0.01]
          - [2.16, -1.01, 0.32]
          - [-0.49, 1.31, -1.08]
      z: {shape: [m], value: [0+0.5j, -1.1-0.8j, -2.2+0.2j], dtype: complex64}
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def square(x):
      return x * x

  @square.backward
  def _(g, x):
      return (3 if x.shape[0] > 2 else 2) * x * g

  def f(p):
      return square(p.x) * xp.real(p.z)
