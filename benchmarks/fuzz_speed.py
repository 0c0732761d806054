"""Draws a second, beside Hypothesis driving the stock checkers over the same network and shapes.

Each figure comes from a process of its own, and leaves out imports: both sides first check
another function once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hypothesis
import numpy as np
from hypothesis import strategies as st

from gradharness.backends import get_backend
from gradharness.cases.loading import load_bytes
from gradharness.suite.fuzz.plan import plan
from gradharness.suite.fuzz.search import fuzz_case
from gradharness.suite.fuzz.space import Space

(CASE,) = load_bytes(
    b"""
title: A small network
timeout: 3600
dims: {batch: 4, features: 3, hidden: 8, out: 2}
inputs:
  x: {shape: [batch, features]}
  w1: {shape: [features, hidden]}
  b1: {shape: [hidden]}
  w2: {shape: [hidden, out]}
code: |
  def f(x, w1, b1, w2):
      return xp.tanh(x @ w1 + b1) @ w2
""",
    Path("network.yaml"),
)


def ours(name, device):
    backend = get_backend(name, device)
    (other,) = load_bytes(b"title: t\ninputs: {x: {shape: [99]}}\ncode: f = xp.sin", Path("a.yaml"))
    fuzz_case(other, backend, seed=0, examples=1)

    def fuzz():
        result = fuzz_case(CASE, backend, seed=0, examples=None)
        assert result.outcome == "passed", result
        return result.fuzz.draws

    return fuzz


def replaying(name, device):
    """The peer on the very sequence of shapes that our fuzz item draws, repeats included."""
    space = Space(CASE, list(CASE.dims), has_layouts=name == "torch")
    draws = plan(space, 0, None, compiles=name == "jax")
    sizes = (dict(zip(CASE.dims, draw.signature.sizes, strict=True)) for draw in draws)
    return peer(name, device, st.builds(lambda: next(sizes)), len(draws))


def drawing(name, device):
    """The peer as one would write it: Hypothesis draws each shape, from the same ranges."""
    spans = {n: st.integers(dim.sizes[0], dim.sizes[-1]) for n, dim in CASE.dims.items()}
    return peer(name, device, st.fixed_dictionaries(spans), 64)


def peer(name, device, sizes, count):
    check, done = {"jax": check_grads, "torch": gradcheck}[name](device), []

    @hypothesis.settings(max_examples=count, deadline=None, database=None, derandomize=True)
    @hypothesis.given(sizes, st.integers(0, 2**32))
    def test(dims, seed):
        rng = np.random.default_rng(seed)
        check([rng.standard_normal(spec.drawn_shape(dims)) for spec in CASE.arrays.values()])
        done.append(dims)

    return lambda: test() or len(done)


def check_grads(_):
    import jax
    import jax.test_util

    jax.config.update("jax_enable_x64", True)

    def f(x, w1, b1, w2):
        return jax.numpy.tanh(x @ w1 + b1) @ w2

    jax.test_util.check_grads(jax.numpy.sin, [jax.numpy.ones(99)], 1, ["rev"])

    def check(arrays):
        jax.test_util.check_grads(f, list(map(jax.numpy.asarray, arrays)), 1, ["rev"], eps=1e-6)

    return check


def gradcheck(device):
    import torch

    def f(x, w1, b1, w2):
        return torch.tanh(x @ w1 + b1) @ w2

    place = "cuda" if device == "cuda" else "cpu"
    torch.autograd.gradcheck(torch.sin, torch.ones(99, device=place).double().requires_grad_())
    return lambda arrays: torch.autograd.gradcheck(
        f, [torch.tensor(a, device=place, requires_grad=True) for a in arrays]
    )


def measure(who, name, device):
    work = {"ours": ours, "replaying": replaying, "drawing": drawing}[who](name, device)
    wall, cpu = time.perf_counter(), time.process_time()
    draws = work()
    print(json.dumps([draws, time.perf_counter() - wall, time.process_time() - cpu]))


def compare(name, device, env):
    def rates(label, who):
        command = [
            sys.executable,
            __file__,
            "--measure",
            who,
            "--backend",
            name,
            "--device",
            device,
        ]
        draws, wall, cpu = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
        print(f"{name:6}{label:32}{draws:4} draws, {draws / wall:6.1f} a second", flush=True)
        return np.array([draws / wall, draws / cpu])

    stock = {"jax": "check_grads", "torch": "gradcheck"}[name]
    peers = {"its own shapes": "drawing", "our shapes": "replaying"}
    theirs = {how: rates(f"{stock}, {how}", who) for how, who in peers.items()}
    for cache in (", cold cache", ", warm cache") if name == "jax" else ("",):
        mine = rates(f"gradharness{cache}", "ours")
        for how, other in theirs.items():
            wall, cpu = mine / other
            print(f"{'':8}{wall:5.1f} x {stock} on {how} ({cpu:.1f} x in CPU time)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=["torch", "jax"], choices=["torch", "jax"])
    parser.add_argument("--device", default="sim")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.backend[0], options.device)
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"GRADHARNESS_CACHE": cache, "HYPOTHESIS_STORAGE_DIRECTORY": cache}
        if options.device != "cuda":
            env |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        for name in options.backend:
            compare(name, options.device, env)
    return None


if __name__ == "__main__":
    main()
