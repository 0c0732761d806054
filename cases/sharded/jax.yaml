name: primitive_under_shard_map
title: A primitive's gradient by a replicated argument is summed over the devices
source: https://github.com/flatironinstitute/jax-finufft/issues/226
description: >
  JAX sums where an argument is marked as varying over the mesh. Its own primitives mark theirs, and
  one from a library has to do so itself.
tags: [sharded, upstream, jax, fixed]
backends: [jax]
ranks: {points: 2}
dims: {n: 4, modes: 3}
inputs:
  x: {shape: [n], grad: false}
  amplitudes: {shape: [modes]}
placements: {x: shard(0)}
code: |
  import jax
  from jax import P
  from jax.extend.core import Primitive
  from jax.interpreters import ad, mlir

  def waves(x, count):
      return xp.cos(x[:, None] * xp.arange(count, dtype=x.dtype))

  def reference(x, amplitudes):
      return waves(x, len(amplitudes)) @ amplitudes

  def projected(x, g, like):
      return g @ waves(x, *like.shape)

  def primitive(name, function, result):
      made = Primitive(name)
      made.def_impl(function)
      made.def_abstract_eval(result)
      mlir.register_lowering(made, mlir.lower_fun(function, multiple_results=False))
      return made

  series = primitive("cosine_series", reference, lambda x, amplitudes: x)
  adjoint = primitive("its_adjoint", projected, lambda x, g, like: like)
  ad.defjvp(series, None, lambda tangent, x, _: series.bind(x, tangent))
  ad.primitive_transposes[series] = lambda g, x, given: (None, adjoint.bind(x, g, like=given.aval))

  def local(x, amplitudes):
      return series.bind(x, jax.lax.pcast(amplitudes, "points", to="varying"))

  def f(x, amplitudes):
      mapped = jax.shard_map(local, in_specs=(P("points"), P()), out_specs=P("points"))
      return jax.jit(mapped)(x, amplitudes)
fuzz: 16
bugs:
  not_marked_as_varying:
    caught_by: sharding
    match: its own share, where the sum over 'points' is due
    code: |
      def local(x, amplitudes):
          return series.bind(x, amplitudes)
---
name: vjp_inside_shard_map
title: A gradient that `vjp` has summed over the devices is not summed again
source: https://github.com/netket/netket/pull/2229
tags: [sharded, upstream, jax, fixed]
backends: [jax]
ranks: {samples: 2}
axis_type: explicit
dims: {n: 4, width: 3}
inputs:
  w: {shape: [width]}
  x: {shape: [n, width]}
placements: {x: shard(0)}
code: |
  import jax
  from jax import P

  def reference(w, x):
      return xp.sin(x @ w)

  def own_copy(w):
      return jax.lax.pcast(w, "samples", to="varying")

  def backward(saved, g):
      def local(w, x, g):
          dw, dx = jax.vjp(reference, own_copy(w), x)[1](g)
          return jax.lax.psum(dw, "samples"), dx

      return jax.shard_map(local, out_specs=(P(), P("samples")))(*saved, g)

  f = jax.custom_vjp(reference)
  f.defvjp(lambda w, x: (reference(w, x), (w, x)), backward)
fuzz: 16
bugs:
  summed_twice:
    caught_by: sharding
    match: 2 times the right one
    code: |
      def own_copy(w):
          return w
