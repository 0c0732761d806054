"""Sweep the frameworks' own functions for wrong derivatives.

    python benchmarks/field/hunt.py [SWEEP ...] [--jobs N] [-k TEXT] [--device D] [--checks A,B]

The `-points` and `-stats` sweeps and `scipy` try each function of one to three numbers at special
values, and the `-matrices` sweeps each function of arrays at special matrices. `opinfo` and
`modules` run every check on torch's own samples, in several dtypes.
The first failure of each check is printed for each function. Confirm it without gradharness before
you believe it: docs/findings.md says what became of those that were seen.
"""

import argparse
import importlib
import inspect
import itertools
import multiprocessing
import os
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from gradharness import CheckFailed, NotVerified, check
from gradharness.api.check import pose
from gradharness.checks.runner import run
from gradharness.run.problem import Policy

POINTS = {
    1: [(x,) for x in (0.37, 0, 1, -1, 2, -2, 0.5, -0.5, 3, 1e-8, -1e-8, 25, -25, 100, -100)],
    2: [*itertools.product((0.37, 0, 1, -1, 2), (1.3, 0, 1, -1, 2)), (100, 100), (-100, 1.3)],
    3: [*itertools.product((0.6, 0, 1, -1), (1.3, 1, 2), (0.37, 0, 1))],
}
COMPLEX_POINTS = [(z,) for z in (0.3 + 0.4j, -1.3 + 0.4j, -1.3 - 2.4j, 1j, 0j, 0.5 + 0j)]
_GENERIC = np.array([[1.3, -0.4, 0.7], [0.2, 2.1, -0.9], [-0.6, 0.8, 1.7]])
_OTHER = np.array([[0.9, 0.3, -1.1], [-0.5, 1.4, 0.6], [0.25, -0.7, 1.2]])
MATRICES = {
    "generic": _GENERIC,
    "positive definite": _GENERIC @ _GENERIC.T,
    "triangular": np.triu(_GENERIC),
    "diagonal": np.diag([1.0, 2, 3]),
    "identity": np.eye(3),
    "rank one": np.outer([1.0, 2, 3], [1, 2, 3]),
    "zero row": _GENERIC * [[0], [1], [1]],
    "ones": np.ones((3, 3)),
    "zeros": np.zeros((3, 3)),
}
# The arguments that a function of arrays may take, given one of those.
_SIGNATURES = [
    lambda m: (m,),
    lambda m: (m[1],),
    lambda m: (m, _OTHER),
    lambda m: (m[1], _OTHER[0]),
    lambda m: (m, _OTHER[0]),
    lambda m: (m, _OTHER, _OTHER.T),
    lambda m: (m[1], _OTHER[0], _OTHER[1]),
]
NUMERIC = {"error", "finite", "gradient", "linearity", "layout", "repeatable", "mutation", "memory"}
NUMERIC |= {"training", "value", "forward_mode", "second_order", "batched", "shape", "dtype"}
_JAX_MODULES = ["jax.numpy", "jax.nn", "jax.lax", "jax.scipy.special"]
_JAX_ARRAY_MODULES = ["jax.numpy.linalg", "jax.numpy.fft", "jax.lax.linalg", "jax.scipy.linalg"]
_JAX_ARRAY_MODULES += ["jax.scipy.fft", "jax.scipy.signal", "jax.scipy.integrate"]
_SAMPLES = 3
# torch's internal operators, and those that are defined by their input's memory or write to it.
_LEFT_OUT = (
    "_",
    "native_",
    "torch.ops.",
    "as_strided",
    "nn.functional.batch_norm",
    "nn.functional.instance_norm",
)


def at_points(f, array, options):
    """Yield each result at a special point, for the fewest numbers that f takes."""

    def arrays(points, kind):
        return {f"at {point}": [np.array([x], kind) for x in point] for point in points}

    for points in POINTS.values():
        with suppress(Exception):
            y = f(*(array(np.array([x])) for x in points[0]))
            if "float" in str(y.dtype) and y.shape in ((), (1,)):
                break
    else:
        return
    yield from _at(f, array, options, arrays(points, float))
    with suppress(Exception):
        if len(points[0]) == 1 and f(array(np.array([1j]))).shape == y.shape:
            yield from _at(f, array, options, arrays(COMPLEX_POINTS, complex))


def at_matrices(f, array, options):
    """Yield each result at a special matrix, real and complex, for the first arguments that fit."""

    def is_elementwise(arguments):
        with suppress(Exception):
            alone = f(*(array(x.ravel()[:1]) for x in arguments))
            return bool(alone.ravel()[0] == f(*map(array, arguments)).ravel()[0])

    for phase in (1, np.exp(1j * np.array([[0, 1, 2], [-1, 0, 3], [-2, -3, 0]]))):
        for signature in _SIGNATURES:
            arguments = signature(MATRICES["positive definite"] * phase)
            try:
                y = f(*map(array, arguments))
                dtype = str((y[0] if isinstance(y, tuple | list) else y).dtype)
            except Exception:
                continue
            if ("float" in dtype or "complex" in dtype) and not is_elementwise(arguments):
                kind = f"{arguments[0].dtype} {[x.shape for x in arguments]}"
                points = {f"{kind}, {name}": signature(m * phase) for name, m in MATRICES.items()}
                yield from _at(f, array, options, points)
            break


def _at(f, array, options, points):
    # As for a fuzzed draw: a pole or a kink is no fault, and one compiled program serves for all.
    policy = Policy(frozenset(options["checks"])).for_fuzzing()
    arguments = [array(x) for x in next(iter(points.values()))]
    problem = pose(lambda *x: f(*x), arguments, {}, policy, options["device"])[1]
    for where, point in points.items():
        leaves = [leaf.holding(x) for leaf, x in zip(problem.leaves, point, strict=True)]
        result = run(
            replace(problem, leaves=leaves), {"finite", "gradient", "error", *policy.checks}
        )
        if not any(found.phase == "forward" for found in result.findings):  # outside its domain
            yield where, result


def _checked(f, *args, **options):
    try:
        return check(f, *args, allow="any", **options)
    except (CheckFailed, NotVerified) as failure:
        return failure.result


def jax_function(at, name, options):
    import jax

    jax.config.update("jax_enable_x64", True)
    module, _, attribute = name.rpartition(".")
    yield from at(getattr(importlib.import_module(module), attribute), jax.numpy.asarray, options)
    jax.clear_caches()


def jax_distribution_names():
    from jax.scipy import stats

    return jax_names([m.__name__ for m in vars(stats).values() if inspect.ismodule(m)])


def jax_names(paths=_JAX_MODULES):
    modules = map(importlib.import_module, paths)
    skipped = ("load", "save", "from", "set_", "print", "stop_gradient", "empty", "rng_")
    return [
        f"{module.__name__}.{name}"
        for module in modules
        for name, f in vars(module).items()
        if callable(f) and not inspect.isclass(f) and not name.startswith(("_", *skipped))
    ]


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        op.full_name: op
        for op in op_db
        if op.supports_autograd and not op.full_name.startswith(_LEFT_OUT)
    }


def torch_operator(at, name, options):
    import torch

    yield from at(operators()[name].op, torch.tensor, options)


def operator_names(*, elementwise):
    return [k for k, op in operators().items() if ("Ufunc" in type(op).__name__) == elementwise]


def torch_distribution(name, options):
    import torch

    kind, method = name.split(".")

    def f(*numbers):
        given = inspect.signature(getattr(torch.distributions.Distribution, method)).parameters
        split = len(numbers) + 1 - len(given)
        distribution = getattr(torch.distributions, kind)(*numbers[:split])
        return getattr(distribution, method)(*numbers[split:])

    yield from at_points(f, torch.tensor, options)


def torch_distribution_names():
    from torch import distributions

    kinds = (kind for kind in distributions.__all__ if kind[0].isupper())
    return [f"{kind}.{m}" for kind in kinds for m in ("log_prob", "cdf", "icdf", "entropy")]


def opinfo(name, options):
    import torch

    op = operators()[name]
    for dtype in (torch.float32, torch.complex64, torch.bfloat16):
        if dtype not in op.supported_backward_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        samples = [s for s in op.sample_inputs("cpu", dtype, requires_grad=True) if _is_small(s)]
        count = _SAMPLES if dtype == torch.float32 else 1
        for sample in samples[:: -max(len(samples) // count, 1)][:count]:
            # The wrappers keep a matrix symmetric, or leave out what has no single derivative.
            def f(x, args, kwargs, sample=sample):
                result = op.gradcheck_wrapper(op.op, x, *args, **kwargs)
                return sample.output_process_fn_grad(result)

            with suppress(TypeError, ValueError):  # It has no array to differentiate.
                result = _checked(f, sample.input, sample.args, sample.kwargs, **options)
                yield f"{dtype}, {sample.summary()}", result


def _is_small(sample):
    import torch

    leaves = torch.utils._pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    sizes = [x.numel() for x in leaves if isinstance(x, torch.Tensor)]
    return bool(sizes) and 0 < min(sizes) <= max(sizes) <= 2000


@cache
def module_infos():
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db}


def modules(name, options):
    import torch

    torch.manual_seed(0)
    info = module_infos()[name]
    samples = info.module_inputs_func(info, "cpu", torch.float32, True, True)
    for sample in samples[:: -max(len(samples) // 2, 1)][:2]:
        made, given = sample.constructor_input, sample.forward_input
        with suppress(TypeError, ValueError, AttributeError):
            module = info.module_cls(*made.args, **made.kwargs).float()
            yield sample.desc, _checked(module, *given.args, kwargs=given.kwargs, **options)


def scipy(name, options):
    import jax
    import torch
    from scipy import special

    jax.config.update("jax_enable_x64", True)
    f = getattr(special, name)
    for array in (torch.tensor, jax.numpy.asarray):
        for where, result in at_points(f, array, options):
            if not any("numpy()" in found.message for found in result.findings):
                yield f"{result.backend} {where}", result


def scipy_names():
    from scipy.special import _support_alternative_backends as portable

    return [*(info.name for info in portable._special_funcs), "logsumexp", "softmax", "log_softmax"]


SWEEPS = {
    "torch-points": (partial(operator_names, elementwise=True), partial(torch_operator, at_points)),
    "torch-matrices": (
        partial(operator_names, elementwise=False),
        partial(torch_operator, at_matrices),
    ),
    "torch-stats": (torch_distribution_names, torch_distribution),
    "jax-points": (jax_names, partial(jax_function, at_points)),
    "jax-matrices": (
        partial(jax_names, _JAX_ARRAY_MODULES + _JAX_MODULES),
        partial(jax_function, at_matrices),
    ),
    "jax-stats": (jax_distribution_names, partial(jax_function, at_points)),
    "scipy": (scipy_names, scipy),
    "opinfo": (lambda: list(operators()), opinfo),
    "modules": (lambda: list(module_infos()), modules),
}


def hunt(sweep, options, name):
    """Return the counts of outcomes, and a line for the first failure of each check."""
    warnings.simplefilter("ignore")
    counts, lines = Counter(), {}
    for where, result in SWEEPS[sweep][1](name, options):
        found = [one for one in result.findings if one.check in NUMERIC]
        counts["failed" if found else result.outcome.replace("failed", "passed")] += 1
        for one in found:
            said = " / ".join(one.message.splitlines()[:3])[:220]
            lines.setdefault(one.check, f"{name} {where[:160]}\n    {one.check}: {said}")
    return counts, list(lines.values())


def each(work, names, jobs):
    """Yield the work on each name. After a crash, the next name is tried by itself."""
    alone = False
    while names:
        try:
            with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
                for found in pool.map(work, names[:1] if alone else names):
                    names = names[1:]
                    yield found
            alone = False
        except BrokenProcessPool:
            if alone:
                yield Counter(crashed=1), [f"{names[0]}\n    it ends the process"]
                names = names[1:]
            alone = not alone


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sweeps", nargs="*", default=list(SWEEPS))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("-k", default="", help="only the functions whose name contains this")
    parser.add_argument("--after", help="go on after the function of this name")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--checks", default="", help="opt-in checks, with commas between them")
    given = parser.parse_args()
    asked = {"device": given.device, "checks": [name for name in given.checks.split(",") if name]}
    os.environ |= {"SCIPY_ARRAY_API": "1", "OMP_NUM_THREADS": "1"}
    for chosen in given.sweeps:
        names = [name for name in SWEEPS[chosen][0]() if given.k in name]
        names = names[names.index(given.after) + 1 :] if given.after in names else names
        total, started = Counter(), time.perf_counter()
        for outcomes, failures in each(partial(hunt, chosen, asked), names, given.jobs):
            total += outcomes
            print(*failures, sep="\n", end="\n" * bool(failures), flush=True)
        print(f"== {chosen}: {dict(total)} in {time.perf_counter() - started:.0f} s", flush=True)
