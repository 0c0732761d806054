"""Right gradients that are hard for finite differences, and wrong ones that are easy to miss.

Each is written once against the Array API. A wrong one is a forward pass with a hand-written rule;
without the rule it is its own control.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradharness import custom_vjp, device_of


@dataclass(frozen=True)
class Hard:
    name: str
    dtype: str
    draw: Callable  # from a NumPy generator
    forward: Callable  # (xp, x)
    rule: Callable | None = None  # (xp, g, x)

    def point(self, seed):
        return np.asarray(self.draw(np.random.default_rng([seed, zlib.crc32(self.name.encode())])))

    def function(self, xp, *, control=False):
        def f(x):
            return self.forward(xp, xp.asarray(x) if isinstance(x, np.ndarray) else x)

        if self.rule is None or control:
            return f
        f = custom_vjp(f)
        f.backward(lambda g, x: xp.astype(self.rule(xp, g, x), x.dtype))
        return f


def normal(*shape, scale=1.0, mean=0.0):
    return lambda rng: mean + scale * rng.standard_normal(shape)


def between(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def including(*values):
    return lambda rng: np.r_[values, rng.standard_normal(9)]


def complex_normal(size):
    return lambda rng: rng.standard_normal(size) + 1j * rng.standard_normal(size)


def count(xp, x):
    """0, 1, 2, ... beside `x`, along its last axis."""
    return xp.astype(xp.arange(x.shape[-1], device=device_of(x)), x.dtype)


def mixer(xp, x):
    """A fixed matrix with no symmetry."""
    k = xp.arange(x.shape[-1], device=device_of(x))
    entries = (3 * k[:, None] + k * k + 7 * k[:, None] * k) % 131 - 65
    return xp.astype(entries, x.dtype) / (40 * math.sqrt(x.shape[-1]))


def rotary(xp, x):
    """The angles are large, and are rounded in the input's dtype."""
    angles = 1.37 * count(xp, x)
    return x * xp.cos(angles) + xp.roll(x, 1) * xp.sin(angles)


def softmax(xp, x):
    shifted = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return shifted / xp.sum(shifted, axis=-1, keepdims=True)


def relu(xp, x):
    return xp.where(x > 0, x, xp.zeros_like(x))


def sigmoid(xp, x):
    return 1 / (1 + xp.exp(-x))


def rms(xp, x, eps):
    return xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps)


def network(xp, x, activation):
    for _ in range(4):
        x = activation(xp, x @ mixer(xp, x) + 0.1)
    return x


def attention(xp, x):
    return softmax(xp, x @ xp.matrix_transpose(x @ mixer(xp, x))) @ x


def logistic_map(xp, x):
    for _ in range(14):
        x = 3.9 * x * (1 - x)
    return x


def through(dtype, inner):
    return lambda xp, x: xp.astype(inner(xp, xp.astype(x, getattr(xp, dtype))), x.dtype)


def sin(xp, x):
    return xp.sin(x)


def tanh(xp, x):
    return xp.tanh(x)


def sum_of_sines(xp, x):
    return xp.sum(xp.sin(x))


F16, BF16, F32, F64, C64 = "float16", "bfloat16", "float32", "float64", "complex64"

RIGHT = [
    Hard("attention", F32, normal(5, 6), attention),
    Hard("attention_bfloat16", BF16, normal(5, 6), attention),
    Hard("tanh_network_float16", F16, normal(3, 12), lambda xp, x: network(xp, x, tanh)),
    Hard("relu_network_bfloat16", BF16, normal(16, 24), lambda xp, x: network(xp, x, relu)),
    Hard("wide_relu_network", F32, normal(200, 128), lambda xp, x: xp.mean(network(xp, x, relu))),
    Hard("rotary", F32, normal(2, 512), rotary),
    Hard("chaos", F32, between(0.1, 0.9, 6), logistic_map),
    Hard("saturated_tanh", F32, between(9, 14, 7), tanh),
    Hard("saturated_softmax", F32, normal(3, 5, scale=40), softmax),
    Hard("sum_of_softmax", F32, normal(11), lambda xp, x: xp.sum(softmax(xp, x))),
    Hard("one_minus_cos", F32, normal(9, scale=1e-3), lambda xp, x: 1 - xp.cos(x)),
    Hard("one_minus_cos_float64", F64, normal(9, scale=1e-5), lambda xp, x: 1 - xp.cos(x)),
    Hard("naive_softplus", F32, between(-30, 5, 20), lambda xp, x: xp.log(1 + xp.exp(x))),
    Hard(
        "naive_variance",
        F32,
        normal(40, mean=300),
        lambda xp, x: xp.mean(x * x) - xp.mean(x) ** 2,
    ),
    Hard("exp_of_80", F32, between(60, 80, 6), lambda xp, x: xp.exp(x)),
    Hard("log_of_any_size", F64, lambda r: 10 ** r.uniform(-25, 25, 12), lambda xp, x: xp.log(x)),
    Hard("cube_of_1e-9", F32, normal(6, scale=1e-9), lambda xp, x: x**3),
    Hard("exp_of_1e-9", F64, normal(6, scale=1e-9), lambda xp, x: xp.exp(x)),
    Hard("tan_by_its_pole", F64, between(1.570, 1.5707, 5), lambda xp, x: xp.tan(x)),
    Hard("atanh_by_its_pole", F32, between(0.9999, 0.99999, 5), lambda xp, x: xp.atanh(x)),
    Hard("chirp", F32, between(20, 60, 8), lambda xp, x: xp.cos(x * x)),
    Hard("ripple", F64, normal(8), lambda xp, x: x + 1e-4 * xp.sin(3e4 * x)),
    Hard("offset_3e7", F64, normal(5), lambda xp, x: 3e7 + xp.sum(xp.tanh(x))),
    Hard("product_of_60", F32, between(0.5, 1.6, 60), lambda xp, x: xp.prod(x)),
    Hard("product_with_zero", F32, including(0.0), lambda xp, x: xp.prod(x)),
    Hard("all_zeros", F32, lambda r: np.zeros(6), lambda xp, x: relu(xp, x) + xp.abs(x)),
    Hard("clip_on_both_ends", F32, including(-1.0, 1.0), lambda xp, x: xp.clip(x, -1.0, 1.0)),
    Hard("min_of_all_equal", F32, lambda r: np.full(5, 0.3), lambda xp, x: xp.min(x)),
    Hard("median_of_ties", F64, lambda r: np.full(3, 2.0), lambda xp, x: xp.sort(x)[1:2]),
    Hard("floor_on_a_step", F32, including(2.0, -1.0), lambda xp, x: xp.floor(x) * x),
    Hard("kink_1e-10_away", F64, including(3 + 1e-10), lambda xp, x: xp.abs(x - 3)),
    Hard("signed_square_at_0", F32, including(0.0), lambda xp, x: x * xp.abs(x)),
    Hard("float16_inside", F32, normal(12), through(F16, tanh)),
    Hard("float16_branch", F32, normal(12), lambda xp, x: xp.sum(x * through(F16, sin)(xp, x))),
    Hard("float32_inside", F64, normal(4, 6), lambda xp, x: through(F32, attention)(xp, x) / 3),
    Hard(
        "rule_in_float32",
        F32,
        normal(40, scale=4),
        tanh,
        lambda xp, g, x: g * (1 - xp.tanh(xp.astype(x, xp.float32)) ** 2),
    ),
    Hard(
        "seven_digit_constant",
        F32,
        normal(9),
        lambda xp, x: x * math.pi,
        lambda xp, g, x: g * 3.141593,
    ),
    Hard("masked_logits", F32, including(-np.inf, -np.inf), softmax),
    Hard("complex_modulus", C64, complex_normal(7), lambda xp, x: xp.abs(x) * xp.exp(x)),
    Hard(
        "nearly_singular_inverse",
        F64,
        lambda r: np.ones((4, 4)) + 1e-5 * r.standard_normal((4, 4)),
        lambda xp, x: xp.linalg.inv(x),
    ),
    Hard("sum_of_1e5", F32, between(1, 2, 100_000), lambda xp, x: xp.sum(xp.sqrt(x))),
]


def one_in(xp, x, index, factor):
    return xp.where(count(xp, x) == index, factor * xp.ones_like(x), xp.ones_like(x))


def rms_norm_rule(xp, g, x, eps):
    size = rms(xp, x, eps)
    return (g - x * xp.mean(g * x, axis=-1, keepdims=True) / size**2) / size


def softmax_rule(xp, g, x, axis=-1):
    p = softmax(xp, x)
    return p * (g - xp.sum(g * p, axis=axis, keepdims=True))


def float32_only(xp, x, factor):
    return factor if x.dtype == xp.float32 else 1.0


WRONG = [
    Hard(
        "three_digit_constant", F32, normal(9), lambda xp, x: x * math.pi, lambda xp, g, x: g * 3.14
    ),
    Hard(
        "five_digit_constant",
        F64,
        normal(9),
        lambda xp, x: 2**x,
        lambda xp, g, x: g * 2**x * 0.69315,
    ),
    Hard("factor_in_float16", F16, normal(9), sin, lambda xp, g, x: 1.002 * g * xp.cos(x)),
    Hard(
        "factor_in_float32_alone",
        F32,
        normal(30),
        sin,
        lambda xp, g, x: g * xp.cos(x) * float32_only(xp, x, 1.001),
    ),
    Hard(
        "element_in_float32_alone",
        F32,
        between(-1, 1, 5000),
        sin,
        lambda xp, g, x: g * xp.cos(x) * one_in(xp, x, 4096, float32_only(xp, x, 1.01)),
    ),
    Hard(
        "one_of_50000",
        F32,
        between(-1, 1, 50_000),
        sum_of_sines,
        lambda xp, g, x: g * xp.cos(x) * one_in(xp, x, 31_415, 1.02),
    ),
    Hard(
        "tail_dropped",
        F32,
        normal(257),
        sin,
        lambda xp, g, x: g * xp.cos(x) * one_in(xp, x, 256, 0),
    ),
    Hard(
        "bessel_correction",
        F32,
        normal(3000),
        lambda xp, x: xp.var(x),
        lambda xp, g, x: g * 2 * (x - xp.mean(x)) / 2999,
    ),
    Hard(
        "epsilon_forgotten",
        F32,
        normal(2, 10, scale=0.2),
        lambda xp, x: x / rms(xp, x, 1e-6),
        lambda xp, g, x: rms_norm_rule(xp, g, x, 0.0),
    ),
    Hard(
        "epsilon_added",
        F32,
        between(0.01, 1, 12),
        lambda xp, x: xp.log(x),
        lambda xp, g, x: g / (x + 1e-5),
    ),
    Hard("wrong_axis", F32, normal(4, 4), softmax, lambda xp, g, x: softmax_rule(xp, g, x, 0)),
    Hard(
        "small_term_dropped",
        F64,
        normal(7),
        lambda xp, x: xp.sum(xp.exp(x) + 3e-6 * xp.sin(x)),
        lambda xp, g, x: g * xp.exp(x),
    ),
    Hard(
        "small_entries_flushed",
        F32,
        including(-17.0),
        lambda xp, x: xp.exp(x),
        lambda xp, g, x: xp.where(x < -16, xp.zeros_like(x), g * xp.exp(x)),
    ),
    Hard(
        "all_of_1e-20", F32, normal(6), lambda xp, x: 1e-20 * x * x, lambda xp, g, x: 1e-20 * g * x
    ),
    Hard(
        "tiny_inputs",
        F32,
        normal(6, scale=1e-7),
        lambda xp, x: x**3,
        lambda xp, g, x: 3.01 * g * x * x,
    ),
    Hard(
        "huge_inputs",
        F32,
        between(1e8, 1e9, 6),
        lambda xp, x: xp.sqrt(x),
        lambda xp, g, x: 0.501 * g / xp.sqrt(x),
    ),
    Hard(
        "behind_an_offset",
        F64,
        normal(5),
        lambda xp, x: 3e7 + sum_of_sines(xp, x),
        lambda xp, g, x: 1.003 * g * xp.cos(x),
    ),
    Hard(
        "fast_wave_detached", F32, normal(8), lambda xp, x: xp.sin(2000 * x), lambda xp, g, x: 0 * g
    ),
    Hard(
        "ripple_ignored",
        F64,
        normal(8),
        lambda xp, x: x + 1e-2 * xp.sin(300 * x),
        lambda xp, g, x: g,
    ),
    Hard(
        "straight_through", F32, normal(12, scale=3), lambda xp, x: xp.round(x), lambda xp, g, x: g
    ),
    Hard(
        "leak_forgotten",
        F32,
        including(-1.0),
        lambda xp, x: relu(xp, x) + 1e-4 * x,
        lambda xp, g, x: g * xp.astype(x > 0, x.dtype),
    ),
    Hard(
        "factor_on_a_kink",
        F32,
        lambda r: np.zeros(8),
        lambda xp, x: xp.abs(x),
        lambda xp, g, x: 1.001 * g * xp.sign(x),
    ),
    Hard(
        "steep_on_a_kink",
        F32,
        including(0.0),
        lambda xp, x: xp.abs(x),
        lambda xp, g, x: g * (xp.sign(x) + 5 * xp.astype(x == 0, x.dtype)),
    ),
    Hard(
        "ties_each_get_all",
        F32,
        including(-4.0, -4.0, -4.0),
        lambda xp, x: xp.min(x),
        lambda xp, g, x: g * xp.astype(x == xp.min(x), x.dtype),
    ),
    Hard(
        "zero_at_a_smooth_zero",
        F32,
        including(0.0),
        sin,
        lambda xp, g, x: g * xp.cos(x) * xp.abs(xp.sign(x)),
    ),
    Hard(
        "smooth_zero_beside_a_kink",
        F32,
        including(0.0, 5.0, 5.0),
        lambda xp, x: xp.max(x) + sum_of_sines(xp, x),
        lambda xp, g, x: (
            g
            * (
                xp.astype(x == xp.max(x), x.dtype) / xp.sum(xp.astype(x == xp.max(x), x.dtype))
                + xp.cos(x) * xp.abs(xp.sign(x))
            )
        ),
    ),
    Hard(
        "divides_by_the_zero",
        F32,
        including(0.0),
        lambda xp, x: xp.prod(x),
        lambda xp, g, x: g * xp.prod(x) / x,
    ),
    Hard(
        "factor_behind_float32",
        F64,
        normal(12),
        through(F32, tanh),
        lambda xp, g, x: 1.002 * g / xp.cosh(x) ** 2,
    ),
    Hard(
        "factor_behind_float16",
        F32,
        normal(12),
        through(F16, tanh),
        lambda xp, g, x: 1.5 * g / xp.cosh(x) ** 2,
    ),
    Hard(
        "conjugate_forgotten",
        C64,
        complex_normal(6),
        lambda xp, x: xp.exp(x),
        lambda xp, g, x: g * xp.exp(x),
    ),
    Hard(
        "transpose_forgotten",
        F32,
        normal(3, 7),
        lambda xp, x: x @ mixer(xp, x),
        lambda xp, g, x: g @ mixer(xp, x),
    ),
    Hard(
        "rolled_the_wrong_way",
        F32,
        normal(9),
        lambda xp, x: xp.roll(x, 1),
        lambda xp, g, x: xp.roll(g, 1),
    ),
    Hard("cotangent_unused", F32, normal(9), sum_of_sines, lambda xp, g, x: xp.cos(x)),
    Hard(
        "cotangent_rectified",
        F32,
        normal(9),
        sum_of_sines,
        lambda xp, g, x: relu(xp, g) * xp.cos(x),
    ),
    Hard("divides_by_the_cotangent", F32, normal(9), sin, lambda xp, g, x: g * g / g * xp.cos(x)),
    Hard(
        "shortcut_for_equal_cotangents",
        F32,
        normal(9),
        sin,
        lambda xp, g, x: xp.where(xp.max(g) == xp.min(g), xp.ones_like(g), g) * xp.cos(x),
    ),
    Hard(
        "rule_in_float16",
        F32,
        normal(9),
        tanh,
        lambda xp, g, x: g / xp.astype(xp.cosh(xp.astype(x, xp.float16)), x.dtype) ** 2,
    ),
    Hard(
        "overflow_in_float32",
        F32,
        between(-120, -95, 5),
        lambda xp, x: xp.tanh(x / 2) / 2,
        lambda xp, g, x: g * xp.exp(-x) / (1 + xp.exp(-x)) ** 2,
    ),
]
