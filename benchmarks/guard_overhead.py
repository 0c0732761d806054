"""What the guards and the simulated device cost on torch, beside plain torch.

    python benchmarks/guard_overhead.py

Targets: a guarded transformer step on a GPU takes at most 2 times an unguarded one, and an
operation on tiny tensors at most 25 times as long on `sim` as on the CPU.
"""

import statistics
import time

import torch
from torch import nn

from gradharness import accelerator, guard

ROUNDS = 15
OPERATIONS = {
    "a + b": lambda a, b: a + b,
    "a * 2": lambda a, b: a * 2,
    "a.sin()": lambda a, b: a.sin(),
    "a @ b": lambda a, b: a @ b,
    "a.sum()": lambda a, b: a.sum(),
    "a.softmax(0)": lambda a, b: a.softmax(0),
    "a.mul_(b)": lambda a, b: a.mul_(b),
    "a.clone()": lambda a, b: a.clone(),
    "a[1:]": lambda a, b: a[1:],
    "cat([a, b])": lambda a, b: torch.cat([a, b]),
    "zeros_like(a)": lambda a, b: torch.zeros_like(a),
}


def median_seconds(clock, *functions):
    """Interleaved, so that a busy machine slows all alike. The first round only warms up."""
    times = [[] for _ in functions]
    for _ in range(ROUNDS + 1):
        for function, taken in zip(functions, times, strict=True):
            start = clock()
            function()
            taken.append(clock() - start)
    return [statistics.median(taken[1:]) for taken in times]


def training_step(device, width, depth, batch, length):
    layers = (
        nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(depth)
    )
    model = nn.Sequential(nn.Embedding(100, width), *layers, nn.Linear(width, 100)).to(device)
    optimiser = torch.optim.Adam(model.parameters())
    tokens = torch.randint(100, (batch, length), device=device)

    def step():
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimiser.step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return step


def compare_steps():
    device = accelerator("torch")
    on_gpu = torch.cuda.is_available()
    print(f"A transformer step on {torch.cuda.get_device_name() if on_gpu else 'sim (no GPU)'}")
    print(f"{'width, depth, batch, length':30}{'plain':>10}{'guarded':>12}{'ratio':>8}")
    for size in [(64, 2, 8, 16), *[(256, 4, 32, 128), (1024, 12, 16, 512)] * on_gpu]:
        step = training_step(device, *size)
        # Entering and leaving the guard is part of the price.
        plain, guarded = median_seconds(time.perf_counter, step, guard("torch")(step))
        print(f"{size!s:30}{plain * 1e3:7.2f} ms{guarded * 1e3:9.2f} ms{guarded / plain:8.2f}")


def compare_operations(calls=500):
    def repeated(operation, device):
        a, b = torch.ones(2, 4, 4, device=device)
        return lambda: [operation(a, b).ndim for _ in range(calls)]

    print(f"\n{'An operation on 4 x 4 tensors':30}{'cpu':>10}{'sim':>12}{'ratio':>8}")
    ratios = []
    for name, operation in OPERATIONS.items():
        runs = (repeated(operation, device) for device in ("cpu", accelerator("torch", "sim")))
        cpu, sim = (seconds / calls * 1e6 for seconds in median_seconds(time.thread_time, *runs))
        ratios.append(sim / cpu)
        print(f"{name:30}{cpu:7.2f} us{sim:9.2f} us{sim / cpu:8.1f}")
    print(f"median ratio {statistics.median(ratios):.1f}, worst {max(ratios):.1f}")


if __name__ == "__main__":
    compare_steps()
    compare_operations()
