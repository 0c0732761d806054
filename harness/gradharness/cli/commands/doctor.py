"""Show each backend's version and device, and try a right and a wrong gradient on it."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from gradharness.core.errors import CheckFailed, HarnessError, NotVerified, Unavailable
from gradharness.core.names import BACKENDS, DEVICE_CHOICES, GUARDS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=DEVICE_CHOICES,
        default="auto",
        help="with cuda, fail unless every GPU backend has a GPU",
    )


def main(args: argparse.Namespace) -> int:
    from gradharness.report.environment import describe_environment

    environment = describe_environment(seed=0)
    print(f"Python {environment.python} on {environment.platform}")
    print(f"GPU: {environment.gpu or 'none found'}")
    healthy = [_is_healthy(name, args.device) for name in BACKENDS]
    if args.device == "cuda" and not all(healthy):
        print("The GPU tests need a CUDA GPU for cupy, torch and jax; see above.", file=sys.stderr)
    return 0 if all(healthy) else 1


def _is_healthy(name: str, device: str) -> bool:
    """Print one backend's line, and return whether the command may still succeed."""
    from gradharness.backends import get_backend

    try:
        resolved = get_backend(name, device).device
        _try_both_rules(name, device)
    except Unavailable as reason:
        print(f"{name:6} unavailable: {reason}")
        return device != "cuda"
    except Exception as fault:  # The other backends are still worth a look.
        print(f"{name:6} broken: {type(fault).__name__}: {fault}")
        return False
    guards = "no guards" if resolved == "cpu" else f"armed: {', '.join(GUARDS)}"
    print(f"{name:6} {sys.modules[name].__version__:14} {resolved:5} {guards}")
    if (name, resolved) == ("torch", "sim"):
        print(f"{'':6} {_simulated_type()}")
    return True


def _simulated_type() -> str:
    from gradharness.backends.torch import sim

    if reason := sim.why_not_cuda():
        return f"simulated as `lazy`, so code that asks for CUDA is not verified: {reason}"
    return f"simulated as {' and '.join(map(str, sim.devices()))}: the C++ part is built"


def _try_both_rules(name: str, device: str) -> None:
    """Raise unless `check` passes a right backward rule and fails a wrong one."""
    import numpy as np

    from gradharness.api.check import check
    from gradharness.backends import get_backend
    from gradharness.core.leaves import Leaf

    x = get_backend(name, device).put(Leaf("x", np.array([1, -2, 3], np.float32), "float32"))
    try:
        check(_square(2), x, backend=name, device=device)
    except (CheckFailed, NotVerified) as alarm:
        raise HarnessError(f"a right gradient did not pass: {alarm}") from None
    try:
        check(_square(3), x, backend=name, device=device)
    except CheckFailed as failure:
        if failure.result.checks["gradient"] == "failed":
            return
    raise HarnessError("a wrong gradient was not found")


def _square(factor: int) -> Callable[[Any], Any]:
    from gradharness.api.custom_vjp import custom_vjp

    square = custom_vjp(lambda x: x * x)
    square.backward(lambda g, x: factor * x * g)
    return square
