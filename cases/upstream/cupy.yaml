# CuPy has no gradients of its own, but the tape's rules are only as right as the functions they call.
# Each bug is put back in portable code, so that it is caught without a GPU too.
name: fft_fortran_order
title: An FFT along the last axis is right for an array in Fortran order
source: https://github.com/cupy/cupy/issues/1934
tags: [upstream, cupy, fixed]
backends: [numpy, cupy]
inputs:
  x: {value: [[1, 2], [3, 5], [4, 9]], dtype: complex64, layout: transposed}
code: |
  def f(x):
      return xp.fft.fftn(x, axes=(1,))
expect:
  value: [[3, -1], [8, -2], [13, -5]]
  grad: {x: [[2, 0], [2, 0], [2, 0]]}
bugs:
  memory_read_as_rows:
    description: The buffer goes to the transform as it lies in memory.
    caught_by: value
    code: |
      def f(x):
          return xp.fft.fftn(xp.reshape(x.T, x.shape), axes=(1,))
---
name: irfft_keeps_input
title: A complex-to-real FFT leaves its input as it was
source: https://github.com/cupy/cupy/pull/3848
description: cuFFT may use the input of such a transform as scratch space, so it must get a copy.
tags: [upstream, cupy, fixed]
backends: [numpy, cupy]
inputs:
  x: {shape: [4, 65], dtype: complex64}
code: |
  def f(x):
      return xp.fft.irfft(x), xp.fft.irfftn(x)
fuzz: false
bugs:
  input_as_scratch:
    description: The transform works in the caller's array.
    caught_by: mutation
    code: |
      def f(x):
          results = xp.fft.irfft(x), xp.fft.irfftn(x)
          x *= 0.5
          return results
---
name: det_of_zeros
title: The determinant of a matrix of zeros is 0, though its factorisation breaks down
source: https://github.com/cupy/cupy/issues/2650
tags: [upstream, cupy, fixed]
inputs:
  a: {value: [[0, 0], [0, 0]]}
code: |
  def f(a):
      return xp.linalg.det(a)
expect:
  value: 0
  grad: {a: [[0, 0], [0, 0]]}
bugs:
  zero_pivot:
    description: Elimination carries on past a pivot of zero.
    caught_by: value
    code: |
      def f(a):
          pivot = a[:1, :1]
          return xp.sum(pivot * (a[1:, 1:] - a[1:, :1] / pivot * a[:1, 1:]))
---
name: solve_complex_system
title: solve is right for a complex matrix
source: https://github.com/cupy/cupy/issues/1602
tags: [upstream, cupy, complex, fixed]
backends: [numpy, cupy]
inputs:
  a: {value: [[1, "1j"], [0, "2j"]]}
  b: {value: ["1+1j", "2j"]}
code: |
  def f(a, b):
      return xp.linalg.solve(a, b)
expect:
  value: [1, 1]
---
name: qr_complex_product
title: The QR factors of a complex matrix multiply to that matrix
source: https://github.com/cupy/cupy/issues/2193
tags: [upstream, cupy, complex, fixed]
backends: [numpy, cupy]
inputs:
  a: {value: [["1+1j", 2], [0, "1j"], [1, "1-2j"]]}
code: |
  def f(a):
      q, r = xp.linalg.qr(a)
      return q @ r
expect:
  value: [["1+1j", 2], [0, "1j"], [1, "1-2j"]]
  grad: {a: [[1, 1], [1, 1], [1, 1]]}
---
name: convolve_reversed_view
title: A direct convolution is right for a view with negative strides
source: https://github.com/cupy/cupy/issues/10303
description: The backward pass of a convolution is where a reversed view turns up.
tags: [upstream, cupy, fixed]
slow: true
inputs:
  x: {value: [1, 2, 3, 4]}
  kernel: {value: [1, 10], grad: false}
code:
  cupy: |
    from cupyx.scipy.signal import convolve

    from gradharness import custom_vjp

    @custom_vjp
    def f(x, kernel):
        return convolve(x, kernel, method="direct")

    @f.backward
    def _(g, x, kernel):
        return convolve(g[::-1], kernel, mode="valid", method="direct")[::-1], None
---
name: piecewise_flat_conditions
title: piecewise reads a flat list of conditions as one mask, as NumPy does
source: https://github.com/cupy/cupy/issues/9267
tags: [upstream, cupy]
backends: [numpy, cupy]
inputs:
  x: {value: [3, 3]}
  like: {value: [0, 0], grad: false}
code: |
  def f(x, like):
      return x * xp.piecewise(like, [True, False], [1, 2])
expect:
  value: [3, 6]
  grad: {x: [1, 2]}
known:
  - {backend: cupy, versions: "<=14.2.0", check: [value, gradient], reason: "gives [1, 1] for [1, 2]"}
