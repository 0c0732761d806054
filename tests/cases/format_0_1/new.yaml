name: "new"
title: The gradient of softplus is right, and stays on the device
# source: https://example.org/issues/1   # the report that this case comes from
# backends: [torch]                      # default: numpy, cupy, torch and jax

# The example runs at these sizes; fuzzing draws others.
dims:
  batch: 3
  n: 4

# The arguments of f: float32, drawn from a normal distribution, on the device, differentiated.
# Other keys: dtype, range, value, device: host, grad: false.
inputs:
  x: {shape: [batch, n]}

# A module that defines f. xp is the backend's Array API namespace. Native code works too:
# `from mylib import loss as f`, a torch.autograd.Function, a jax.custom_vjp.
code: |
  from gradharness import custom_vjp

  @custom_vjp
  def softplus(x):
      return xp.log1p(xp.exp(x))

  @softplus.backward
  def _(g, x):
      return g / (1 + xp.exp(-x))

  def f(x):
      return softplus(x)

# Optional: the defect put back, to prove that this case would catch it.
bugs:
  wrong_sign:
    description: The exponent in the backward rule has lost its minus sign.
    caught_by: gradient
    code: |
      @softplus.backward
      def _(g, x):
          return g / (1 + xp.exp(x))
