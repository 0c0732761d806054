"""What a kernel computes. Under `make test-gpu` the same tests hold the real compiler to it."""

import collections

import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp as exp_by_name
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from gradharness.core.errors import Unsupported

pytestmark = pytest.mark.gpu


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@triton.jit
def apply(x, y, out, BODY: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, BODY(tl.load(x + i), tl.load(y + i)))


def applied(put, body, x, y, dtype=None):
    out = put(torch.zeros_like(x, dtype=dtype))
    apply[(1,)](put(x), put(y), out, body, len(x))
    return out.cpu()


@triton.jit
def add(x, y):
    return x + y


@triton.jit
def multiply(x, y):
    return x * y


@triton.jit
def divide(x, y):
    return tl.div_rn(x.to(tl.float32), y.to(tl.float32))


@triton.jit
def choose(x, y):
    return tl.where(x > y, -x, tl.maximum(tl.abs(y), 0.5))


@triton.jit
def first(x, y):
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("body", "right"),
    [
        (add, torch.add),
        (multiply, torch.mul),
        (divide, torch.div),
        (choose, lambda x, y: torch.where(x > y, -x, y.abs().clamp(min=0.5))),
    ],
    ids=["add", "multiply", "divide", "choose"],
)
def test_16_bit_arithmetic_is_right_to_the_bit(put, dtype, body, right):
    x, y = ((randn(1024, seed=s) * 4 ** randn(1024, seed=s + 2)).to(dtype) for s in (0, 1))
    assert torch.equal(applied(put, body, x, y), right(x, y))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_a_store_rounds_to_nearest_even(put, dtype):
    x = torch.cat([randn(768), 1 + torch.arange(256) / 256])  # The second part holds ties.
    out = put(torch.zeros(1024, dtype=dtype))
    apply[(1,)](put(x), put(x), out, first, 1024)
    assert torch.equal(out.cpu().float(), x.to(dtype).float())


@triton.jit
def library(x, y):
    powers = libdevice.pow(tl.abs(y), x) + libdevice.fast_expf(x) + exp_by_name(y)
    return libdevice.tanh(x) + libdevice.log1p(x * x) + libdevice.erfc(y) + tl.erf(x) + powers


@triton.jit
def logic_on_blocks(x, y):
    return tl.where(x > 0 and not y > 0 or x < -1, 1.0, 0.0)  # noqa: RUF021


@triton.jit
def scalar_conditions(x, y):
    first_program = tl.program_id(0) == 0
    return tl.where(~(first_program & (x > 0)), x, y) + (first_program | (y > 0)).to(tl.float32)


@triton.jit
def counters_are_int32(x, y):
    for i in range(-3, 0):
        x += (i // 2).to(tl.float32)  # rounds towards zero
    for j in tl.static_range(-3, 0):
        y += j // 2  # rounds down
    return x * y + min(3, tl.program_id(0) + 1)


@triton.jit
def linear(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def branching(a, b):
    if a > b:  # noqa: SIM108
        larger = a
    else:
        larger = b
    return larger


@triton.jit
def recurrence(x, y):
    return tl.associative_scan((x, y), 0, linear)[1]


@triton.jit
def reductions(x, y):
    return tl.reduce(x, 0, branching) + tl.argmax(y, 0) + x.sum() + tl.min(y.reshape(4, 4).T)


@triton.jit
def scans(x, y):
    return tl.cumsum(x, 0, reverse=True) + tl.sort(y) + tl.cumsum(y.reshape(2, 8), 1).reshape(16)


def right_recurrence(x, y):
    states = [y[0]]
    for a, b in zip(x[1:], y[1:], strict=True):
        states.append(states[-1] * a + b)
    return torch.stack(states)


RIGHT = {
    "library": lambda x, y: (
        x.tanh() + (x * x).log1p() + y.erfc() + x.erf() + y.abs() ** x + x.exp() + y.exp()
    ),
    "logic_on_blocks": lambda x, y: ((x > 0) & ~(y > 0) | (x < -1)).float(),
    "scalar_conditions": lambda x, y: torch.where(x > 0, y, x) + 1,
    "counters_are_int32": lambda x, y: (x - 2) * (y - 4) + 1,
    "recurrence": right_recurrence,
    "reductions": lambda x, y: (x.max() + y.argmax() + x.sum() + y.min()).expand(16),
    "scans": lambda x, y: (
        x.flip(0).cumsum(0).flip(0) + y.sort()[0] + y.reshape(2, 8).cumsum(1).flatten()
    ),
}


@pytest.mark.filterwarnings("ignore:Logical operators")
@pytest.mark.parametrize("name", RIGHT)
def test_the_language_means_what_it_does_when_compiled(put, name):
    x, y = randn(16), randn(16, seed=1)
    found = applied(put, globals()[name], x, y)
    torch.testing.assert_close(found, RIGHT[name](x, y), rtol=1e-4, atol=1e-5)


@triton.jit
def block_product(a, b, out, rows, N: tl.constexpr):
    left = tl.make_block_ptr(a, (rows, 2 * N), (2 * N, 1), (0, 0), (N, N), (1, 0))
    right = tl.make_block_ptr(b, (2 * N, N), (N, 1), (0, 0), (N, N), (1, 0))
    total = tl.zeros([N, N], tl.float32)
    for _ in range(2):
        block = tl.load(left, boundary_check=(0,), padding_option="zero")
        total = tl.dot(block, tl.load(right), total, input_precision="ieee")
        left, right = tl.advance(left, (0, N)), right.advance((N, 0))
    result = tl.make_block_ptr(out, (rows, N), (N, 1), (0, 0), (N, N), (1, 0))
    tl.store(result, total, boundary_check=(0,))


@pytest.mark.skipif(triton.__version__ >= "3.9", reason="this Triton has no block pointers")
@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_block_pointers_and_dot(put, dtype):
    a, b, out = randn(5, 32).to(dtype), randn(32, 16).to(dtype), put(torch.zeros(5, 16))
    block_product[(1,)](put(a), put(b), out, 5, 16)
    torch.testing.assert_close(out.cpu(), a.float() @ b.float())


@triton.jit
def add_transposed(source, out, rows):
    target = tl.make_tensor_descriptor(out, [16, 16], [16, 1], [16, 16])
    target.atomic_add([0, 0], source.load([0, 0]).T)


def test_tensor_descriptors(put):
    x, out = randn(5, 16).bfloat16(), put(torch.ones(16, 16, dtype=torch.bfloat16))
    triton.set_allocator(lambda size, *_: put(torch.zeros(size, dtype=torch.int8)))
    add_transposed[(1,)](TensorDescriptor.from_tensor(put(x), [16, 16]), out, 5)
    assert torch.equal(out.cpu(), 1 + torch.cat([x, torch.zeros(11, 16).bfloat16()]).T)


@triton.jit
def atomics(x, index, total, largest, count):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.atomic_add(total + tl.load(index + i), tl.load(x + i))
    tl.atomic_max(largest + tl.load(index + i), tl.load(x + i))
    tl.atomic_add(count, 1)


def test_atomics_with_lanes_that_share_an_address(put):
    x, index = randn(24), torch.arange(24) % 3
    results = [put(t) for t in (torch.zeros(3), torch.full((3,), -9.0), torch.zeros(1).int())]
    atomics[(3,)](put(x), put(index), *results)
    right = [x.reshape(8, 3).sum(0), x.reshape(8, 3).amax(0), torch.tensor([3]).int()]
    torch.testing.assert_close([result.cpu() for result in results], right)


Pair = collections.namedtuple("Pair", "tensor scale")


@triton.heuristics({"HAS_SHIFT": lambda args: args["shift"] is not None})
@triton.jit
def arguments(pair, shift, out, tiny: tl.float64, HAS_SHIFT: tl.constexpr, N: tl.constexpr = 4):
    i = tl.arange(0, N)
    x = tl.load(pair.tensor + i, mask=i < 3) * pair.scale
    if HAS_SHIFT:
        x += tl.load(shift)
    tl.store(out + i, x + tiny)


def test_tuples_defaults_heuristics_and_masked_lanes(put):
    out = put(torch.ones(4, dtype=torch.float64))
    arguments[lambda meta: (meta["N"] // 4,)](Pair(put(torch.ones(3)), 0.5), None, out, 1e-60)
    assert out.cpu().tolist() == [0.5, 0.5, 0.5, 1e-60]


@triton.jit
def widen(out, stride):
    tl.store(out, stride.to(tl.int64))


def test_the_integer_one_is_a_constant(put):
    widen[(1,)](out := put(torch.zeros(1)), 2)
    with pytest.raises(Exception, match="has no attribute 'to'"):
        widen[(1,)](out, 1)


def test_a_host_tensor_is_refused(put):
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        apply[(1,)](put(randn(4)), randn(4), put(randn(4)), add, 4)


@triton.jit
def assembly(x, y):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def bessel(x, y):
    return libdevice.j0(x)


@triton.jit
def wait_for_last(flag):
    if tl.program_id(0) == 1:
        tl.atomic_xchg(flag, 1)
    while tl.atomic_add(flag, 0) == 0:
        pass


def test_what_the_interpreter_cannot_do_is_unsupported(put, device):
    if device == "cuda":
        pytest.skip("a real GPU runs these")
    for body, reason in [(assembly, "inline assembly"), (bessel, "j0")]:
        with pytest.raises(Unsupported, match=reason):
            applied(put, body, randn(4), randn(4))
    with pytest.raises(Unsupported, match="waits for a later one"):
        wait_for_last[(2,)](put(torch.zeros(1).int()))


@triton.jit
def over_several_lines(out):
    a_name_that_is_longer_than_the_last_line = tl.full(
        (1,),
        3.0,
        tl.float32,
    )
    tl.store(out + tl.arange(0, 1), a_name_that_is_longer_than_the_last_line)


def test_a_call_may_end_left_of_where_it_starts(put):
    over_several_lines[(1,)](out := put(torch.zeros(1)))
    assert out.item() == 3
