"""The cost of checking Triton kernels with no GPU, beside Triton's own interpreter.

Each figure is processor time, in a fresh process for each kernel. "First check" includes loading
the backend, the simulated device and the interpreter, but not importing torch and Triton.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext

import torch
import triton
import triton.language as tl

from gradharness import accelerator, check, guard

SMALL, LARGE = (4, 48), (128, 1000)


@triton.jit
def rms_norm(x, w, y, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0) * n, tl.arange(0, BLOCK)
    value = tl.load(x + row + at, mask=at < n, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value) / n + 1e-6)
    tl.store(y + row + at, value * scale * tl.load(w + at, mask=at < n), mask=at < n)


@triton.jit
def rms_norm_backward(x, w, g, dx, dw, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0) * n, tl.arange(0, BLOCK)
    value = tl.load(x + row + at, mask=at < n, other=0).to(tl.float32)
    cotangent = tl.load(g + row + at, mask=at < n, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value) / n + 1e-6)
    unit, weighted = value * scale, cotangent * tl.load(w + at, mask=at < n, other=0)
    tl.store(dx + row + at, scale * (weighted - unit * tl.sum(weighted * unit) / n), mask=at < n)
    tl.store(dw + row + at, cotangent * unit, mask=at < n)


@triton.jit
def scaled_silu(x, w, y, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0) * n, tl.arange(0, BLOCK)
    value = tl.load(x + row + at, mask=at < n, other=0).to(tl.float32)
    tl.store(y + row + at, value * tl.sigmoid(value) * tl.load(w + at, mask=at < n), mask=at < n)


@triton.jit
def scaled_silu_backward(x, w, g, dx, dw, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0) * n, tl.arange(0, BLOCK)
    value = tl.load(x + row + at, mask=at < n, other=0).to(tl.float32)
    cotangent, gate = tl.load(g + row + at, mask=at < n, other=0), tl.sigmoid(value)
    slope = gate * (1 + value * (1 - gate))
    tl.store(dx + row + at, cotangent * slope * tl.load(w + at, mask=at < n), mask=at < n)
    tl.store(dw + row + at, cotangent * value * gate, mask=at < n)


KERNELS = {"norm": (rms_norm, rms_norm_backward), "activation": (scaled_silu, scaled_silu_backward)}


def function(forward_kernel, backward_kernel):
    def launch(kernel, x, *tensors):
        rows, n = x.shape
        kernel[(rows,)](x, *tensors, n, triton.next_power_of_2(n))

    class Rows(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x := x.contiguous(), w := w.contiguous())
            launch(forward_kernel, x, w, y := torch.empty_like(x))
            return y

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            dx, dw = torch.empty_like(x), torch.empty_like(x)
            launch(backward_kernel, x, w, g.contiguous(), dx, dw)
            return dx, dw.sum(0)

    return Rows.apply


def inputs(shape, **options):
    return torch.randn(shape, **options), torch.randn(shape[1], **options)


def seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def both_passes(f, device, watched=nullcontext):
    """Return the median time of a forward and a backward launch."""
    arguments = inputs(LARGE, device=device, requires_grad=True)
    with watched():
        return statistics.median(seconds(lambda: f(*arguments).sum().backward()) for _ in range(5))


def measure(name):
    f = function(*KERNELS[name])
    if triton.knobs.runtime.interpret:
        return [both_passes(f, "cpu")]
    checks = [seconds(lambda: check(f, *inputs(SMALL), device="sim")) for _ in range(2)]
    device = accelerator("torch")
    return [*checks, both_passes(f, device), both_passes(f, device, lambda: guard("torch"))]


def in_a_fresh_process(name, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, __file__, "--one", name]
    return map(float, subprocess.check_output(command, env=environment, text=True).split())


def main():
    print(f"check on {SMALL}; both passes on {LARGE}")
    print(f"{'':12}first check  next check  Triton's interpreter    ours  with memory checks")
    for name in KERNELS:
        first, second, plain, checked = in_a_fresh_process(name)
        (peer,) = in_a_fresh_process(name, TRITON_INTERPRET="1")
        print(
            f"{name:12}{first:9.2f} s{second:10.2f} s{peer:20.2f} s{plain:6.2f} s{checked:6.2f} s"
            f" ({checked / peer:.1f} times Triton's, {checked / plain:.1f} times ours)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--one", choices=KERNELS, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        print(*measure(one))
    else:
        main()
