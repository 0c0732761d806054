"""The numbers that decide between pass and fail, each with its reason.

Step sizes, and factors inside an error estimate, stay beside their algorithms. After changing a
number here, run the `hard` and `stock` parts of benchmarks/gradient_check.py.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    """The user's own limits, which replace those below. None leaves one to be derived."""

    rtol: float | None = None
    atol: float | None = None


# The machine epsilon of each kind of arithmetic. float16 has that of TF32.
FLOAT64, FLOAT32, TF32, BFLOAT16 = 2.0**-52, 2.0**-23, 2.0**-10, 2.0**-7


def rounding_rtol(epsilon: float) -> float:
    """Return the relative error that any computation at this epsilon may have.

    16-bit kernels accumulate in 32 bits, so they need few units in the last place. float64 is
    given many, as 1e-11 is still far below any fault.
    """
    return epsilon * (4 if epsilon > 1e-4 else 64 if epsilon > FLOAT64 else 2**16)


def gross_rtol(epsilon: float) -> float:
    """Return the relative error that costs half the digits, which rounding alone rarely does."""
    return float(epsilon**0.5)


# A gradient against finite differences

# What one central difference in float64 reaches. Agreement this close needs no error bar.
FLOAT64_RTOL = 1e-7
# For the float64 gradient of code meant for float32, which may have constants of seven digits.
WIDENED_RTOL = 1e-6
# For a first look at a float32 gradient. Anything further off is examined in full.
FIRST_LOOK_RTOL = 2e-6
# The least for a narrow gradient with no float64 one beside it, whose rounding cannot be measured.
NO_FLOAT64_RTOL = 5e-5
# Among very many kinks, as in a ReLU network, a step that crosses none must resolve this.
SHORT_STEP_RTOL = 1e-4
# With a wider relative error bar than this, agreement is not a pass.
WIDEST_ERROR_BAR = 1e-3
# Small entries are verified in further rounds, until one that is off by this much would show.
SMALLEST_FAULT = 1e-3
# A leaf's gradient is what is left of terms that cancel, if other rounding changes it this much.
ERRATIC = 0.25
# Relative to the largest entry, an error this small is float64's own rounding.
NEGLIGIBLE = 1e-11
# A rule that works in float32 whatever it is given is off by no more than this in float64.
FLOAT32_RULE_ERROR = 1e-4
# Kinks can nearly cancel in the second difference and yet add up in the first, so the error bar on
# a kink is this many times the gap between its sides.
KINK_MARGIN = 100
# On a kink, a gradient may be this many times as steep as its sides, where several kinks stack.
KINK_STEEPNESS = 2
# f counts as smooth where every slope is resolved this well, so a NaN gradient there is a fault.
SMOOTH_ERROR_BAR = 1e-4
# For tangents, which are judged one output at a time: in float64, and the least in narrower dtypes.
TANGENT_FLOAT64_RTOL, TANGENT_RTOL = 1e-6, 1e-4
# A slope with an error bar this small is resolved even if it is zero.
FLAT_ERROR_BAR = 1e-9

# One array against another

# How many times each measured effect of rounding is allowed, since each is a small sample.
CONDITIONING_MARGIN, CANCELLATION_MARGIN, SCATTER_MARGIN, DRIFT_MARGIN = 4, 16, 6, 64
# The same for the root-mean-square error of a 16-bit array, which is a steadier measure.
BIAS_MARGIN = 4
# The same for the change of a whole array under a tiny move, from this many elements on.
JITTER_MARGIN, JITTER_ELEMENTS = 2, 1000
# The same for the rms error of a 16-bit rule beside that of plain code. A formula of ten operations
# reaches 3, and a sum of 64 terms that is kept in bfloat16 reaches 6.
PLAIN_MARGIN = 4.5
# An error persists if its mean over a few points is this many standard deviations. Rounding does
# that in 1 element of 5,000, so a fault must show in this share of them.
PERSISTENCE, PERSISTENT_SHARE = 4, 0.004
# The margin for the order of atomic additions, measured between two float64 runs.
REORDERING_MARGIN = 64
# 1 - tanh(x) ** 2 is zero in float32 below this, where float64 shows no noise to go by.
SATURATED = 3e-8
# A float64 result this much smaller than a narrower dtype's rounding is a zero.
VANISHING = 1e-6
# An error this many times the right value is what is left of terms that cancel, not a bias.
TRUE_ZERO = 1e3
# Where rounding moves a result by this share of its largest element, agreement verifies nothing.
DIGITS_LOST = 1e-2
# The same where the conditioning of f explains it, so that only float64 can vouch for the code.
ILL_CONDITIONED = 0.25
# Masks are filled with -1e4 or less, which bfloat16 rounds to 9,984.
SMALLEST_FILL = 9e3
# An `expect` literal with this many digits stands for whatever rounds to it; 0.25 is exact.
DIGITS_OF_A_ROUNDED_LITERAL = 5

# Choosing the reference

# f in float64 is the same function as the reference if their outputs agree this well.
SAME_FUNCTION_RTOL = 1e-9
# Widening f's casts moves its outputs by less than this, unless the casts are the point of f.
CASTS_MOVE_RTOL = 8 * BFLOAT16
# Holding stopped values explains a gradient's error if it makes that this many times smaller.
STOPS_EXPLAIN = 16
# A float64 gradient further off than this suggests a kernel that misreads float64 memory.
GARBAGE_RTOL = 1e-3
# A matrix this close to its transpose is symmetric: float32 products such as a @ a.T are not exact.
SYMMETRY_RTOL = 1e-4

# Fuzzing

# A draw is a singular point if a move of 1e-10 changes the value by this share or more.
SINGULAR_JUMP = 1e-3

# Scaling

# When a size doubles twice, the second step adds as many operations as the first to a tree
# reduction, and twice as many to a loop. A ratio of this or more is a loop.
LINEAR_GROWTH = 1.6
