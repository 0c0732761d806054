"""`gradharness.check` beside `torch.autograd.gradcheck` and `jax.test_util.check_grads`.

    python benchmarks/gradient_check.py [hard] [stock] [correct] [speed] [--seeds 0 1 2]

The peers get float64 inputs, as their manuals ask, and their default tolerances. `check` gets each
input in its own dtype. Times are process CPU time on one thread, the best of a few runs.
"""

import argparse
import math
import time
import tracemalloc
import warnings
from collections import Counter, defaultdict

import numpy as np
from gradient_suites import hard, stock

from gradharness import CheckFailed, NotVerified, check
from gradharness.backends import get_backend
from gradharness.core.dtypes import round_to, widest
from gradharness.core.leaves import Leaf


def ours(f, *args, **keywords):
    try:
        return check(f, *args, device="cpu", **keywords).outcome
    except (CheckFailed, NotVerified) as failure:
        return failure.result.outcome


def outcome_of(peer, *args, **keywords):
    try:
        peer(*args, **keywords)
    except (AssertionError, RuntimeError):
        return "failed"
    return "passed"


def checkers(name):
    """Each takes f, the input's values, its dtype and a seed."""
    backend = get_backend(name, "cpu")

    def put(values, dtype, *, wide=False):
        leaf = Leaf("x", round_to(values, dtype), dtype)
        return backend.put(leaf.widened() if wide else leaf)

    def with_ours(f, values, dtype, seed):
        with backend.evaluating(seed, wide=dtype == widest(dtype)):
            return ours(f, put(values, dtype), seed=seed)

    def with_gradcheck(fast):
        def run(f, values, dtype, seed):
            from torch.autograd import gradcheck

            if values.size > 5000:  # It builds the whole Jacobian, as `fast_mode` does on failing.
                return "too large"
            x = put(values, dtype, wide=True).requires_grad_()
            return outcome_of(gradcheck, f, [x], fast_mode=fast)

        return run

    def with_check_grads(f, values, dtype, seed):
        from jax.test_util import check_grads

        with backend.evaluating(seed, wide=True):
            return outcome_of(check_grads, f, [put(values, dtype, wide=True)], 1, modes=["rev"])

    if name == "jax":
        return {"check": with_ours, "check_grads": with_check_grads}
    return {
        "check": with_ours,
        "gradcheck": with_gradcheck(False),
        "fast_mode": with_gradcheck(True),
    }


def score(title, name, trials):
    """`trials` gives (label, whether it is right, f, values, dtype, seed)."""
    tallies, slips, contenders = defaultdict(Counter), [], checkers(name)
    for label, right, *arguments in trials:
        for who, checker in contenders.items():
            outcome = checker(*arguments)
            tallies[who][right, outcome] += 1
            if who == "check" and outcome != ("passed" if right else "failed"):
                slips.append(f"{label}: {outcome}")
    print(f"\n{title}, {name}")
    for who, tally in tallies.items():
        right, wrong = (
            sum(tally[label, outcome] for outcome in ("passed", "failed", "inconclusive"))
            for label in (True, False)
        )
        print(
            f"  {who:12} false alarms {tally[True, 'failed']:3} of {right}, "
            f"misses {wrong - tally[False, 'failed']:3} of {wrong}, "
            f"right but inconclusive {tally[True, 'inconclusive']}"
        )
    print("".join(f"    {slip}\n" for slip in slips), end="")


def hard_trials(name, seeds):
    xp = get_backend(name, "cpu").xp
    for seed in seeds:
        for right, cases in ((True, hard.RIGHT), (False, hard.WRONG)):
            for case in cases:
                yield case.name, right, case.function(xp), case.point(seed), case.dtype, seed


def stock_trials(name, seeds):
    backend = get_backend(name, "cpu")
    operators = stock.jax_operators() if name == "jax" else stock.torch_operators()
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for label, operator in operators.items():
            for scale in stock.SCALES:
                values = round_to(scale * rng.standard_normal(stock.SHAPE), "float32")
                arguments = values, "float32", seed
                yield f"{label} at {scale:g}", True, operator, *arguments
                gradient = float64_gradient(backend, operator, values, rng)
                for fault, factors in stock.faults(gradient, rng).items() if gradient.any() else ():
                    wrong = stock.planted(backend.xp, operator, factors)
                    yield f"{label} at {scale:g}, {fault}", False, wrong, *arguments


def float64_gradient(backend, operator, values, rng):
    with backend.evaluating(0, wide=True):
        x = backend.put(Leaf("x", values.astype(float), "float64"))
        (y,), pullback = backend.vjp(lambda arrays: [operator(*arrays)], [x])
        seed = backend.put(Leaf("y", round_to(rng.standard_normal(y.shape), "float64"), "float64"))
        return backend.fetch(pullback([seed])[0])


def correct_code():
    import jax.numpy as jnp
    import torch
    from jax.test_util import check_grads
    from torch import nn

    torch.manual_seed(0)
    matrix, t = [[3.0, 1.0], [1.0, 2.0]], torch.tensor
    batch_norm = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    rows = {
        "conv1d": (nn.functional.conv1d, torch.randn(2, 3, 9), torch.randn(4, 3, 3)),
        "max at [1, 1]": (torch.max, t([1.0, 1.0])),
        "max at [1e13, 1]": (torch.max, t([1e13, 1.0])),
        "tanh in float16": (jnp.tanh, jnp.float16(0.8)),
        "x * x at 3000": (lambda x: x * x, jnp.float32(3000)),
        "cholesky, torch": (torch.linalg.cholesky, t(matrix)),
        "cholesky, JAX": (jnp.linalg.cholesky, jnp.array(matrix)),
        "abs(z) ** 2, torch": (lambda z: abs(z) ** 2, t(1 + 2j)),
        "abs(z) ** 2, JAX": (lambda z: abs(z) ** 2, jnp.complex64(1 + 2j)),
        "TransformerEncoderLayer": (nn.TransformerEncoderLayer(16, 2), torch.randn(5, 2, 16)),
        "batch norm in training": (batch_norm, torch.randn(6, 5)),
    }
    print(f"\n{'correct code, as given':28}{'check':14}the framework's own")
    for label, (f, *args) in rows.items():
        if isinstance(args[0], torch.Tensor):
            inputs = [x.clone().requires_grad_() for x in args]
            peer = outcome_of(torch.autograd.gradcheck, f, inputs)
        else:
            peer = outcome_of(check_grads, f, args, 1, modes=["rev"])
        print(f"  {label:26}{ours(f, *args):14}{peer}")


def seconds(work, repeats):
    best = math.inf
    for _ in range(repeats):
        started = time.process_time()
        work()
        best = min(best, time.process_time() - started)
    return best


def workloads(size):
    """Scalar and elementwise functions of `size` parameters, in whatever dtype they are given."""
    import torch

    generator, side = torch.Generator().manual_seed(0), math.isqrt(size)
    batch = torch.randn(64, side, generator=generator)
    point = torch.rand(size, generator=generator) * 2 - 1
    return {
        "sum(sin(x))": (lambda x: x.sin().sum(), point),
        "tanh(x)": (torch.tanh, point),
        "loss of a layer": (
            lambda w: torch.tanh(batch.to(w.dtype) @ w / math.sqrt(side)).square().mean(),
            point.view(side, side),
        ),
    }


def doubled_at(f, index):
    import torch

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, g):
            if g is not None:
                g = g.contiguous().clone()
                g.view(-1)[index] *= 2
            return g

    return lambda x: f(Doubled.apply(x))


def against_gradcheck(f, x):
    from torch.autograd import gradcheck

    wide, wrong = x.double().requires_grad_(), doubled_at(f, 4321)
    everywhere = doubled_at(f, slice(None))  # `fast_mode` can miss a single element.
    for label, g, fast in (("right", f, False), ("wrong, fast_mode", everywhere, True)):
        mine = seconds(lambda g=g: ours(g, x), 5)
        started = time.process_time()
        outcome = outcome_of(gradcheck, g, [wide], fast_mode=fast)
        peer = time.process_time() - started
        ratio = "it misses the fault" if fast and outcome == "passed" else f"{peer / mine:.0f}x"
        yield f"{label}: {mine * 1e3:.0f} ms against {peer:.1f} s, {ratio}"
    yield f"one wrong element: {seconds(lambda: ours(wrong, x), 5) * 1e3:.0f} ms"


def against_one_gradient(f, x):
    import torch

    def gradient():
        y = f(z := x.detach().requires_grad_())
        torch.autograd.grad(y, z, torch.ones_like(y))

    unit, wrong = seconds(gradient, 20), doubled_at(f, 654_321)
    yield f"one gradient {unit * 1e3:.1f} ms, check {seconds(lambda: ours(f, x), 5) / unit:.0f}x"
    try:
        check(wrong, x, device="cpu")
        yield "a doubled element is MISSED"
    except CheckFailed as failure:
        named = failure.result.findings[0].message.partition("gradient of ")[2].partition(" is")[0]
        yield f"names {named} in {seconds(lambda: ours(wrong, x), 3) / unit:.0f}x"


def peak_bytes_per_parameter(size, label):
    f, x = workloads(size)[label]
    tracemalloc.start()
    ours(f, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / size


def speed():
    import torch

    torch.set_num_threads(1)
    for size, measure in ((10**4, against_gradcheck), (10**6, against_one_gradient)):
        print(f"\n{size:,} parameters")
        for label, (f, x) in workloads(size).items():
            print(f"  {label:16}", "; ".join(measure(f, x)), flush=True)
    print("\npeak of NumPy's memory, in bytes for each of 250,000, 10^6 and 4 * 10^6 parameters")
    for label in workloads(4):
        peaks = (peak_bytes_per_parameter(size, label) for size in (250_000, 10**6, 4 * 10**6))
        print(f"  {label:16}", ", ".join(f"{peak:.0f}" for peak in peaks))


def main():
    every = ["hard", "stock", "correct", "speed"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(every))
    parser.add_argument("--backend", choices=["torch", "jax"], action="append")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    parts, backends = options.parts or every, options.backend or ["torch", "jax"]
    if unknown := set(parts) - set(every):
        parser.error(f"unknown part {unknown.pop()}")
    warnings.simplefilter("ignore")
    for name in backends if "hard" in parts else ():
        score("hard functions", name, hard_trials(name, options.seeds))
    for name in backends if "stock" in parts else ():
        score("stock operators", name, stock_trials(name, options.seeds))
    if "correct" in parts:
        correct_code()
    if "speed" in parts:
        speed()


if __name__ == "__main__":
    main()
