"""What the simulated device and the tape cost on small arrays, beside NumPy and torch."""

import time

import numpy as np
import torch

from gradharness.backends import get_backend

LAYERS, WIDTH, REPEATS = 10, 8, 300


def network(xp, x, w):
    for _ in range(LAYERS):
        x = xp.tanh(x @ w + 1)
    return xp.sum(x * x)


def microseconds(runs):
    """The best of several rounds each, interleaved, in CPU time."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(7):
        for name, run in runs.items():
            start = time.process_time()
            for _ in range(REPEATS):
                run()
            best[name] = min(best[name], (time.process_time() - start) / REPEATS * 1e6)
    return best


def main():
    torch.set_num_threads(1)
    values = np.random.default_rng(0).normal(size=(2, WIDTH, WIDTH))
    tensors = [torch.tensor(value, requires_grad=True) for value in values]
    forward = {"NumPy": lambda: network(np, *values)}
    gradient = {"torch on the CPU": lambda: torch.autograd.grad(network(torch, *tensors), tensors)}
    for device in ("cpu", "sim"):
        backend = get_backend("numpy", device)
        xp = backend.xp
        arrays, one = [xp.asarray(value) for value in values], xp.ones(())

        def both_passes(backend=backend, xp=xp, arrays=arrays, one=one):
            backend.vjp(lambda primals: [network(xp, *primals)], arrays)[1]([one])

        forward[f"xp on {device}"] = lambda xp=xp, arrays=arrays: network(xp, *arrays)
        gradient[f"the tape on {device}"] = both_passes
    for title, runs in {"forward pass": forward, "forward and backward pass": gradient}.items():
        print(f"{title} of {3 * LAYERS + 2} operations on {WIDTH} x {WIDTH} arrays")
        for name, cost in microseconds(runs).items():
            print(f"  {name:20} {cost:8.0f} us")


if __name__ == "__main__":
    main()
