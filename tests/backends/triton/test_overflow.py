"""`overflow` names the line and the size at which an offset wraps, and never guesses."""

import textwrap

import pytest

from gradharness.cases.build.loaded_code import case_settings
from gradharness.cases.build.problem import build_problem
from gradharness.cases.loading import load_file
from gradharness.checks.runner import run

pytestmark = pytest.mark.gpu

CASE = """\
title: Doubles rows of 1024
backends: [torch]
checks: [overflow]
dims: {{n: {{default: 2, max: {largest}}}}}
inputs: {{x: {{shape: [n, 1024]}}}}
code: |
  import torch
  import triton
  import triton.language as tl

  @triton.jit
  def kernel(x, out, n, width, LARGE: tl.constexpr):
      row, column = tl.program_id(0), tl.arange(0, 1024)
{body}

  def launch(x):
      {prologue}
      out = torch.empty_like(x)
      kernel[({programs},)](x.contiguous(), out, len(x), 1024, x.numel() > {large})
      return out

  class Double(torch.autograd.Function):
      forward = staticmethod(lambda ctx, x: 2 * x)
      backward = staticmethod(lambda ctx, g: launch(g))

  f = Double.apply
"""
COPY = "tl.store(out + at + column, 2 * tl.load(x + at + column))"


@pytest.fixture
def overflow(tmp_path, backend_on):
    def checked(*lines, **changes):
        body = textwrap.indent("\n".join(lines), " " * 6)
        fields = {"largest": 10**7, "programs": "len(x)", "large": 2**31, "prologue": "pass"}
        (path := tmp_path / "rows.yaml").write_text(CASE.format(body=body, **fields | changes))
        (case,), backend = load_file(path), backend_on("torch")
        with case_settings(case, backend, 0):
            return run(build_problem(case, backend, seed=0), only=["overflow"])

    return checked


def assert_wraps(result, line):
    (found,) = result.findings
    assert (found.check, found.phase, found.text) == ("overflow", "backward", line)
    assert found.message.startswith(f"with n={2**21 + 1}, program")
    assert "2147483648 wraps to -2147483648" in found.message


@pytest.mark.parametrize(
    "line", ["at = row * width", "at = (row * width).to(tl.int64)", "at = row << 10"]
)
def test_a_product_in_int32(overflow, line):
    assert_wraps(overflow(line, COPY), line)


def test_the_largest_size_that_fits_passes(overflow):
    assert overflow("at = row * width", COPY, largest=2**21).checks["overflow"] == "passed"


def test_offsets_in_int64_pass(overflow):
    assert overflow("at = row.to(tl.int64) * width", COPY).checks["overflow"] == "passed"


def test_a_wrap_that_reaches_no_address_passes(overflow):
    lines = ["at = row.to(tl.int64) * width", "x += (row * 1103515245 == 7) * 0", COPY]
    unused = "tl.store(out + row * width, tl.rand(1, row * width), row < 0)"
    assert overflow(*lines, unused).checks["overflow"] == "passed"


def test_code_that_turns_to_int64_must_do_so_in_time(overflow):
    lines = ["if LARGE:", "    row = row.to(tl.int64)", "at = row * width", COPY]
    assert overflow(*lines).checks["overflow"] == "passed"
    assert_wraps(overflow(*lines, large=2**32), "at = row * width")


def test_a_loops_counter(overflow):
    lines = ["for i in range(n):", "    at = i * width", f"    {COPY}"]
    assert_wraps(overflow(*lines, programs=1), "at = i * width")


def test_an_offset_that_a_loop_adds_to(overflow):
    lines = ["at = 0", "for _ in range(n):", f"    {COPY}", "    at += width"]
    assert_wraps(overflow(*lines, programs=1), "at += width")


def test_a_pointer_that_a_loop_advances_passes(overflow):
    lines = ["at = 0", "for _ in range(n):", f"    {COPY}", "    x += width", "    out += width"]
    assert overflow(*lines, programs=1).checks["overflow"] == "passed"


def test_code_that_needs_the_values_is_not_verified(overflow):
    result = overflow("at = row * width", COPY, prologue="assert x.isfinite().all()")
    assert result.checks["overflow"] == "inconclusive"
