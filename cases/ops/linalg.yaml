name: $op
title: xp.$op of $dtype arrays
tags: [ops, linalg]
matrix:
  op:
    matmul: {code: "f = lambda a, b: (xp.matmul(a, b), xp.matmul(a[0], b[:, 0]))"}
    tensordot:
      code: |
        def f(a, b):
            return xp.tensordot(a, b, axes=1), xp.tensordot(a, b, axes=((2, 0), (0, 1)))
    vecdot: {code: "f = lambda a, b: (xp.vecdot(a, b[:, 0]), xp.vecdot(b, 2 * b, axis=-2))"}
  dtype: [float32, complex64]
dims: {m: {default: 3, min: 0}, n: {default: 4, min: 0}}
inputs:
  a: {shape: [2, m, n], dtype: $dtype}
  b: {shape: [n, 2], dtype: $dtype}
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 8, checks: []}
---
name: linalg_$op
title: xp.linalg.$op of a stack of $dtype matrices
tags: [ops, linalg]
matrix:
  op:
    cross:
      inputs: {a: {shape: [2, m, 3]}}
      dims: {n: null}
      code: "f = lambda a: xp.linalg.cross(a[0], a[1])"
    diagonal: {code: "f = lambda a: (xp.linalg.diagonal(a), xp.linalg.diagonal(a, offset=-1))"}
    outer: {code: "f = lambda a: xp.linalg.outer(a[0, :, 0], a[1, 0, :])"}
    trace: {code: "f = lambda a: (xp.linalg.trace(a), xp.linalg.trace(a, offset=1))"}
    matrix_norm:
      code: |
        def f(a):
            return [xp.linalg.matrix_norm(a, ord=p) for p in ("fro", "nuc", 1, -2, xp.inf)]
    vector_norm:
      code: |
        def f(a):
            along = [xp.linalg.vector_norm(a, axis=-1, ord=p) for p in (1, 3, -1, xp.inf)]
            return xp.linalg.vector_norm(a), along
    pinv:
      code: "f = lambda a: xp.linalg.pinv(a)"
      known:
        - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: [value, gradient, second_order],
           reason: it drops singular values up to ten times the standard's cutoff}
    svdvals: {code: "f = lambda a: xp.linalg.svdvals(a)"}
    svd:
      description: The sign of each pair of singular vectors is free, so only products are compared.
      code: |
        def f(a):
            u, s, vh = xp.linalg.svd(a, full_matrices=False)
            return s, u[..., :1] @ vh[..., :1, :], u @ vh
    qr:
      description: The sign of each column of Q is free, so it is taken from the diagonal of R.
      code: |
        def f(a):
            q, r = xp.linalg.qr(a)
            d = xp.linalg.diagonal(r)
            sign = d / xp.abs(d)
            return q * sign[..., None, :], xp.conj(sign)[..., None] * r
  dtype: [{float32: {checks: [second_order]}}, {complex64: {slow: true}}]
dims: {m: 4, n: 3}
inputs:
  a: {shape: [2, m, n], dtype: $dtype}
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 12, checks: []}
---
name: linalg_$op
title: xp.linalg.$op of a stack of square $dtype matrices
tags: [ops, linalg]
matrix:
  op:
    cholesky:
      inputs: {a: {domain: spd}}
      code: "f = lambda a: (xp.linalg.cholesky(a), xp.linalg.cholesky(a, upper=True))"
    det:
      description: The determinant of a larger random matrix is beyond the range of float32.
      dims: {n: {default: 4, max: 33}}
      code: "f = lambda a: xp.linalg.det(a)"
      known:
        - {backend: torch, versions: "<=2.14.1", check: second_order,
           reason: reverse over forward mode is wrong}
        - {backend: torch, versions: "<=2.16.0", kind: fuzz,
           check: [gradient, forward_mode, second_order], reason: zeros at a singular matrix}
        - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: gradient,
           reason: zeros at some singular matrices}
        - {backend: jax, versions: "<=0.12.2", kind: fuzz, check: second_order,
           reason: NaN or wrong at a singular matrix}
        - {backend: numpy, kind: fuzz, check: error, match: Singular matrix,
           reason: above order 16 the tape's rule takes the inverse}
    eig:
      description: >
        Eigenvectors come in any order and at any scale, so a matrix function is compared. It stays
        smooth where eigenvalues meet, which eig does not, so draws that make them meet are left out.
      fuzz: &apart {values: [random, negative, positive, small]}
      code: |
        def f(a):
            w, v = xp.linalg.eig(a)
            return (v * (w * w)[..., None, :]) @ xp.linalg.inv(v)
      known:
        - {backend: jax, versions: "<=0.12.2", check: error,
           reason: eigenvectors have no derivative by default}
        - {backend: torch, versions: "<=2.16.0", check: second_order,
           reason: reverse over forward mode raises}
        - {backend: torch, versions: "<=2.16.0", check: linearity, match: up to multiplication,
           reason: a scaled loss exceeds the absolute tolerance on the eigenvectors' phase}
        - {backend: torch, versions: "<=2.16.0", kind: fuzz, check: error, match: up to multiplication,
           reason: and so does the rounding of a large matrix}
        - {backend: torch, device: cuda, versions: "<=2.11.0", kind: fuzz, check: mutation,
           reason: a column-major input is overwritten}
    eigvals:
      description: Eigenvalues come in any order, so a symmetric function of them is compared.
      code: "f = lambda a: xp.sum(xp.square(xp.linalg.eigvals(a)), axis=-1)"
      fuzz: *apart
      known:
        - {backend: jax, versions: "<=0.12.2", check: second_order,
           reason: eigenvectors have no derivative by default}
        - {backend: torch, versions: "<=2.16.0", kind: fuzz, check: second_order,
           match: up to multiplication, reason: the rounding of a large matrix is taken for a phase}
        - {backend: torch, device: cuda, versions: "<=2.11.0", kind: fuzz, check: mutation,
           reason: a column-major input is overwritten}
    eigh:
      description: The sign of each eigenvector is free, so only projections are compared.
      inputs: {a: {domain: symmetric}}
      code: |
        def f(a):
            w, v = xp.linalg.eigh(a)
            return w, v[..., :1] @ xp.conj(v[..., :1]).mT
      known:
        - {backend: torch, versions: "<=2.16.0", check: second_order,
           reason: reverse over forward mode gives NaN or raises}
        - {backend: torch, versions: "<=2.16.0", kind: fuzz, check: forward_mode, match: is nan,
           reason: one repeated eigenvalue makes the tangents of other eigenvectors NaN}
    eigvalsh: {inputs: {a: {domain: symmetric}}, code: "f = lambda a: xp.linalg.eigvalsh(a)"}
    inv: {code: "f = lambda a: xp.linalg.inv(a)"}
    matrix_power: {code: "f = lambda a: [xp.linalg.matrix_power(a, p) for p in (0, 3, -2)]"}
    slogdet:
      code: "f = lambda a: tuple(xp.linalg.slogdet(a))"
      known:
        - {backend: torch, versions: "<=2.14.1", check: second_order,
           reason: reverse over forward mode is wrong}
    solve:
      inputs: {b: {shape: [2, n, 3], dtype: $dtype}}
      code: "f = lambda a, b: (xp.linalg.solve(a, b), xp.linalg.solve(a, b[0, :, 0]))"
      known:
        - {backend: torch, versions: "<=2.14.1", check: second_order,
           reason: reverse over forward mode is wrong}
  dtype: [float32, {complex64: {slow: true}}]
dims: {n: 4}
inputs:
  a: {shape: [2, n, n], dtype: $dtype}
checks: [second_order]
overrides: {torch: {checks: [forward_mode, second_order]}}
fuzz: {examples: 12, checks: []}
---
name: linalg_$op
title: xp.linalg.$op, the main namespace's function under its other name
tags: [ops, linalg]
matrix:
  op:
    matmul: {code: "f = lambda a: xp.linalg.matmul(a, a.mT)"}
    matrix_transpose: {code: "f = lambda a: xp.linalg.matrix_transpose(a)"}
    tensordot: {code: "f = lambda a: xp.linalg.tensordot(a, 2 * a)"}
    vecdot: {code: "f = lambda a: xp.linalg.vecdot(a, 2 * a)"}
dims: {n: {default: 8, min: 0, max: 8}}
inputs:
  a: {shape: [3, n]}
fuzz: 8
