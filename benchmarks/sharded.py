"""Check a column-parallel layer on two ranks in a fresh process, beside one plain gradient there.

For torch the peer is a real job: two gloo processes that take that one gradient.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TORCH_LAYER = """
import sys, torch, torch.distributed as dist

class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        dist.all_reduce(g := g.clone(memory_format=torch.contiguous_format))
        return g

def f(x, w):
    return (Enter.apply(x) @ w).tanh()

x, w = torch.randn(8, 16), torch.randn(16, 32) / 4
"""
TORCH_CHECK = """
from gradharness import check
check(f, x, w, ranks=2, placements={"w": "shard(1)", "output": "shard(1)"}, device=sys.argv[1])
"""
TORCH_PEER = """
rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
f(x.requires_grad_(), w.chunk(2, 1)[rank]).sum().backward()
dist.destroy_process_group()
"""
JAX_LAYER = """
import sys, jax, numpy as np
from jax import P

def f(x, w):
    specs = {"in_specs": (P(), P(None, "tp")), "out_specs": P(None, "tp")}
    return jax.jit(jax.shard_map(lambda x, w: jax.numpy.tanh(x @ w), **specs))(x, w)

def drawn(*shape):
    return jax.device_put(np.random.default_rng(0).normal(size=shape).astype("f") / 4)
"""
JAX_CHECK = """
from gradharness import check
options = {"ranks": {"tp": 2}, "placements": {"w": "shard(1)"}, "device": sys.argv[1]}
check(f, drawn(8, 16), drawn(16, 32), **options)
"""
JAX_PEER = """
jax.config.update("jax_num_cpu_devices", 2)
with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu"), ("tp",))):
    jax.grad(lambda x, w: f(x, w).sum())(drawn(8, 16), drawn(16, 32)).block_until_ready()
"""
# A program, and the argument of each process that runs it.
ROWS = {
    "torch, check on sim": (TORCH_LAYER + TORCH_CHECK, ["sim"]),
    "torch, check on cpu": (TORCH_LAYER + TORCH_CHECK, ["cpu"]),
    "torch, one gradient on gloo": (TORCH_LAYER + TORCH_PEER, ["0", "1"]),
    "JAX, check on sim": (JAX_LAYER + JAX_CHECK, ["sim"]),
    "JAX, check on cpu": (JAX_LAYER + JAX_CHECK, ["cpu"]),
    "JAX, one gradient": (JAX_LAYER + JAX_PEER, [""]),
}


def timed(program: str, arguments: list[str]) -> tuple[float, float]:
    """Return the seconds on the clock, and of processor time."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "layer.py").write_text(program)
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        commands = ([sys.executable, "layer.py", argument] for argument in arguments)
        running = [subprocess.Popen(c, cwd=folder, env=os.environ | loopback) for c in commands]
        if max(abs(process.wait()) for process in running):
            sys.exit("a run failed")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, sum(after[:2]) - sum(before[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    # Interleaved, so that all meet the same load; the first round fills the caches.
    rounds = [[timed(*row) for row in ROWS.values()] for _ in range(repeats + 1)][1:]
    print(f"{'median of ' + str(repeats):28} {'wall':>7} {'processor':>10}")
    for name, runs in zip(ROWS, zip(*rounds, strict=True), strict=True):
        wall, processor = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:28} {wall:6.2f}s {processor:9.2f}s")


if __name__ == "__main__":
    main()
