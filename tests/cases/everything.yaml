name: everything
title: Every key of the format
source: https://example.org/issues/1
description: Longer text
tags: [a, b]
backends: [numpy, torch]
matrix: {power: [2]}
dims:
  n: 2
  steps: {default: 3, min: 0, max: 64, loop: true}
inputs:
  x: {value: [1, "1+2j", .inf], shape: [n + 1]}
  index: {shape: [steps], dtype: int32, range: [0, n], device: host}
  model:
    struct: dataclass
    fields:
      scale: {shape: [n, n], domain: spd, layout: transposed, grad: false}
      parts: {struct: tuple, items: [{const: null}, {size: 2*n}, {value: 1e-4}]}
code:
  default: |
    def f(x, index, model):
        return x**power
  torch: |
    f = lambda x, index, model: x**power
bugs:
  loop: {caught_by: [error, gradient], match: "a|b", backends: torch, code: pass}
expect: {value: [1, "-3+4j", .inf], grad: {"model.parts[2]": 0}}
requires: [cuda, triton]
checks: [forward_mode]
skip: {layout: a reason}
allow: {scalar_index: 2, host_read: any}
tolerance: {rtol: 1e-4, atol: 0}
overrides: {torch: {allow: {host_read: 2}, tolerance: {atol: 1}, checks: batched}}
timeout: 30
slow: true
seed: 7
fuzz: {examples: 9, dims: {n: 2, steps: {max: 4}}, layouts: strided, values: [zeros], dtypes: float16}
known:
  - {backend: torch, device: cuda, versions: "<=2.11", check: gradient, reason: a link}
