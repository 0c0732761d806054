%YAML 1.2
---
name: every_key_$power
title: Every key of the format, for power $power
source: https://example.org/issues/1
description: >
  Written by hand, in the short
  and the long forms.
tags: [frozen, 1.10]
backends: [NumPy, pytorch]
matrix:
  power:
    - 2
    - 3: {timeout: 90, expect: {value: [[1, 8, 27], 6], grad: {x: [4, 13, 28]}}}
dims:
  n: 2
  steps: {default: 3, min: 1, max: 6, loop: true}
inputs:
  x: {value: [1,2,3], shape: [n + 1], dtype: torch.float64}
  index: {shape: [steps], dtype: int32, range: (0, n), device: host}
  model:
    struct: dataclass
    fields:
      scale: &square {shape: (n, n), domain: spd, layout: transposed, grad: false}
      other: {<<: *square, domain: lower}
      parts: {struct: tuple, items: [{const: null}, {size: 2*n}, {value: "1+2j", grad: false}]}
  table: {value: [[1,2], [3,4]], grad: false}
  wide: {shape: [2,128], grad: false}
  layer: {module: make}
code:
  default: |
    def make(n):
        return {"count": xp.ones(n, dtype=xp.int32)}

    def f(x, index, model, table, wide, layer):
        return x**power, xp.sum(x)
bugs:
  reads_back:
    description: Reads an element on the host
    caught_by: [host_read, scalar_index]
    match: host|element
    backends: numpy
    code: |
      def f(x, **others):
          return x**power + 0 * float(x[0]), xp.sum(x)
expect:
  value: [[1, 4, 9], 6]
  grad: {x: [3, 5, 7]}
requires: [json]
checks: [forward_mode]
skip: {layout: a reason}
allow: {transfer: any, scalar_index: 0}
tolerance: {rtol: 1e-4, atol: 0}
overrides:
  torch: {allow: {host_read: 2}, tolerance: {atol: 1e-9}, checks: second_order, skip: {scaling: a reason}}
known:
  - {backend: torch, device: cuda, versions: "<=1.0", kind: fuzz, check: gradient, reason: a link}
timeout: 60
slow: true
seed: 7
fuzz:
  examples: 4
  dims: {n: 2, steps: {min: 2, max: 4}}
  layouts: [contiguous, strided]
  values: [random, zeros]
  containers: [dict, list]
  checks: []
  programs: false
...
