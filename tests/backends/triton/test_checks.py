"""Planted faults in kernels are found at their line, and the right kernels beside them pass."""

import re

import pytest
import torch
import triton
import triton.language as tl

from gradharness import CheckFailed, check, guard
from tests.checks.numeric import result_of, with_rule

pytestmark = pytest.mark.gpu

N, BLOCK = 10, tl.constexpr(4)


def doubling(launch):
    """Returns f(x) = 2x, whose backward pass is `launch(cotangent, zeros, grid)`."""

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

        @staticmethod
        def backward(ctx, g):
            g = g.contiguous()
            out = torch.zeros_like(g)
            result = launch(g, out, (triton.cdiv(len(g), BLOCK.value),))
            return result if isinstance(result, torch.Tensor) else out

    return Double.apply


@pytest.fixture
def outcome(device):
    def run(launch, **options):
        try:
            return check(doubling(launch), torch.linspace(1, 2, N), device=device, **options)
        except CheckFailed as failure:
            return failure.result

    return run


def assert_found(result, name, *lines_and_messages):
    """Each finding of the check is at a line that holds some text, and matches a pattern."""
    found = [one for one in result.findings if one.check == name]
    assert len(found) == len(lines_and_messages), found
    for one, (line, message) in zip(found, lines_and_messages, strict=True):
        assert one.file == __file__
        assert line in one.text
        assert re.search(message, one.message), one.message


@triton.jit
def masked(g, out, loaded, stored, used):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(g + i, i < loaded)
    tl.store(out + i, tl.where(i < used, 2 * values, 0), i < stored)


def test_a_right_kernel_passes(outcome):
    result = outcome(lambda g, out, grid: masked[grid](g, out, N, N, N))
    assert (result.outcome, result.checks["memory"]) == ("passed", "passed")


def test_an_over_read_whose_value_is_never_used(outcome):
    result = outcome(lambda g, out, grid: masked[grid](g, out, N + 1, N, N))
    assert {one.check for one in result.findings} == {"memory"}
    assert_found(result, "memory", ("tl.load(g + i", r"program 2 of masked loads from g \+ 10,"))
    assert result.findings[0].phase == "backward"


def test_a_store_past_a_view_but_inside_its_storage(outcome):
    def launch(g, _, grid):
        out = g.new_zeros(2 * N)[:N]
        masked[grid](g, out, N, N + 2, N)
        return out

    assert_found(outcome(launch), "memory", ("tl.store(out + i", r"stores to out \+ 10, outside"))


def test_a_load_from_between_the_elements_of_a_view(outcome):
    result = outcome(lambda g, out, grid: masked[grid](g.repeat(2)[::2], out, N, N, N))
    assert_found(result, "memory", ("tl.load(g + i", r"program 0 .* g \+ 1, .* strides \[2\]"))


def test_a_guard_reports_a_kernels_fault_too(put, device):
    if device == "cuda":
        pytest.skip("a guard leaves a real GPU's kernels to it")
    x = put(torch.ones(N))
    with pytest.raises(CheckFailed, match="stores to out"), guard("torch", device=device):
        masked[(3,)](x, x.clone(), N, N + 1, N)


def test_a_result_that_no_program_writes(outcome):
    def launch(g, _, grid):
        out = torch.empty_like(g)
        masked[grid](g, out, N, N - 1, N)
        return out

    message = r"no program of masked writes out\[9\].* the gradient of .* allocated at test_checks"
    assert_found(outcome(launch), "memory", ("tl.store(out + i", message))


@pytest.mark.parametrize("used", [N, N + 1])
def test_unwritten_memory_is_a_fault_only_if_it_is_used(outcome, used):
    def launch(g, _, grid):
        padded, out = g.new_empty(12), g.new_zeros(12)
        padded[:N] = g
        masked[grid](padded, out, 12, 12, used)
        return out[:N] + out[N:].sum()

    fault = ("tl.load(g + i", r"program 2 of masked loads g \+ 10, which nobody wrote")
    assert_found(outcome(launch), "memory", *[fault][: used - N])


@triton.jit
def shared(g, out, scratch, n, HOW: tl.constexpr):
    program = tl.program_id(0)
    i = program * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(g + i, i < n)
    tl.store(out + i, 2 * values, i < n)
    if HOW == "different values":
        tl.store(scratch, program + 1.0)
    elif HOW == "equal values":
        tl.store(scratch, 1.0)
    elif HOW == "a neighbour's result":
        tl.store(scratch + program, tl.load(out + program * BLOCK - 1, program > 0))
    elif HOW == "a neighbour's input":
        tl.store(scratch + program, tl.load(scratch + program + 1) + 1)
    elif HOW == "lanes":
        tl.store(scratch + program + 0 * i, i, program == 0)
    elif HOW == "atomics":
        tl.atomic_add(scratch + 0 * i, values)
    elif HOW == "atomics after a plain store":
        tl.store(scratch, 1.0, program == 0)
        tl.atomic_add(scratch, 1.0)


@pytest.mark.parametrize(
    ("how", "line", "message"),
    [
        ("different values", "program + 1.0", r"program 1 .* stores scratch \+ 0, and program 0"),
        ("a neighbour's result", "tl.load(out +", r"1 .* loads out \+ 3, and program 0 stores"),
        ("a neighbour's input", "tl.load(scratch", r"1 .* stores scratch \+ 1, and program 0 load"),
        ("lanes", "0 * i, i,", "from several lanes"),
        ("atomics after a plain store", "atomic_add(scratch, 1.0)", "program 0 stores it"),
        ("equal values", None, None),
        ("atomics", None, None),
    ],
)
def test_races(outcome, how, line, message):
    result = outcome(lambda g, out, grid: shared[grid](g, out, g.new_zeros(4), N, how))
    assert_found(result, "memory", *([(line, message)] if line else []))


@triton.jit
def locked(g, out, total, lock, n, RELEASE_EARLY: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(g + i, i < n), i < n)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if RELEASE_EARLY:
        tl.atomic_xchg(lock, 0)
    tl.store(total, tl.load(total) + 1)
    if not RELEASE_EARLY:
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("early", [False, True])
def test_a_lock_orders_what_it_guards(outcome, early):
    def launch(g, out, grid):
        locked[grid](g, out, g.new_zeros(1), g.new_zeros(1, dtype=torch.int32), N, early)

    assert_found(outcome(launch), "memory", *[("tl.load(total)", "a race")][:early])


def test_a_host_tensor_is_a_device_finding(outcome):
    result = outcome(lambda g, out, grid: masked[grid](g, torch.zeros(N), N, N, N))
    assert_found(result, "device", ("torch.zeros(N)", "cannot be accessed from Triton"))


def tuned(sizes, **options):
    @triton.autotune([triton.Config({"SIZE": size}) for size in sizes], key=[], **options)
    @triton.jit
    def accumulate(g, out, n, loaded, SIZE: tl.constexpr):
        tl.static_assert(SIZE > 1)
        i = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
        tl.atomic_add(out + i, 2 * tl.load(g + i, i < loaded), i < n)

    return accumulate


def whole(meta):
    return (triton.cdiv(N, meta["SIZE"]),)


def test_configurations_that_agree_pass_and_leave_the_tuner_as_it_was(outcome):
    kernel = tuned([1, 2, 8], reset_to_zero=["out"])  # The first does not compile.
    assert outcome(lambda g, out, _: kernel[whole](g, out, N, N)).outcome == "passed"
    assert (kernel.cache, len(kernel.configs)) == ({}, 3)


def test_a_configuration_with_another_gradient(outcome):
    kernel = tuned([4, 8, 2], reset_to_zero=["out"])
    (found,) = outcome(lambda g, out, grid: kernel[grid](g, out, N, N)).findings
    assert found.check == "gradient"
    assert found.message.startswith("with accumulate autotuned to SIZE=2")


def test_a_configuration_that_reads_out_of_bounds(outcome):
    kernel = tuned([2, 4], reset_to_zero=["out"])
    result = outcome(lambda g, out, _: kernel[whole](g, out, N, 99))
    assert_found(result, "memory", ("tl.load(g + i", r"autotuned to SIZE=4.* g \+ 10"))


def test_a_kernel_whose_timing_spoils_its_first_result(outcome):
    kernel = tuned([2, 4])
    (found,) = outcome(lambda g, out, _: kernel[whole](g, out, N, N)).findings
    assert found.check == "gradient"
    assert "in which accumulate is autotuned" in found.message


@torch.library.triton_op("gradharness_tests::doubled_by_a_kernel", mutates_args=())
def double(x: torch.Tensor, stored: int) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    torch.library.wrap_triton(masked)[(3,)](x.contiguous(), out, N, stored, N)
    return out


double.register_autograd(
    lambda ctx, g: (double(g, ctx.stored), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "stored", inputs[1]),
)


def test_a_triton_op(device):
    x = torch.linspace(1, 2, N)
    assert check(double, x, N, device=device).checks["memory"] == "passed"
    with pytest.raises(CheckFailed, match=r"no program of masked writes out\[9\]"):
        check(double, x, N - 1, device=device)


@triton.jit
def scaled_in_float32(source, target, factor, n, block: tl.constexpr):
    at = tl.arange(0, block)
    values = tl.load(source + at, mask=at < n).to(tl.float32)
    tl.store(target + at, values * factor, mask=at < n)


@pytest.mark.parametrize(("factor", "outcome"), [(3.0, "passed"), (3.0003, "failed")])
def test_a_kernel_for_float32_gets_a_sharp_reference(factor, outcome, device):
    def times(k, x):
        y = torch.empty(len(x), dtype=x.dtype, device=x.device)
        scaled_in_float32[(1,)](x.contiguous(), y, k, len(x), 32)
        return y

    f = with_rule(lambda x: times(3.0, x), lambda g, x: times(factor, g))
    assert result_of(f, torch.linspace(-1, 2, 9).bfloat16(), device=device).outcome == outcome
