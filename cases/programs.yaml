name: programs
title: In generated programs, each gradient keeps its input's device, dtype, shape and structure
description: >
  The fuzz items of this case do not vary its inputs. They compose other programs like this one,
  from slices, reshapes, products, reductions, structs and hops between host and device.
tags: [generated]
fuzz: {programs: true}
inputs:
  s:
    struct: dict
    fields:
      matrix: {shape: [3, 2]}
      vector: {shape: [2], device: host}
      scalar: {shape: [], dtype: float64}
      empty: {shape: [0], device: host}
code: |
  from gradharness import to_device, to_host

  def f(s):
      product = s["matrix"][1:, :] @ to_device(s["vector"])
      product, scalar = to_host((product, s["scalar"]))
      return xp.concat([product, s["empty"]]), 2 * scalar
