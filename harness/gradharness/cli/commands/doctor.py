"""Show each backend's version and device, and whether its guards are armed."""

import argparse
import sys

from gradharness.core.errors import GuardDisarmed, Unavailable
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
    healthy = [_examine(name, args.device) for name in BACKENDS]
    if args.device == "cuda" and not all(healthy):
        print("The GPU tests need a CUDA GPU for cupy, torch and jax; see above.", file=sys.stderr)
    return 0 if all(healthy) else 1


def _examine(name: str, device: str) -> bool:
    from gradharness.backends import get_backend
    from gradharness.run.arming import armed

    try:
        backend = get_backend(name, device)
        with armed(backend):
            guards = "no guards" if backend.device == "cpu" else f"armed: {', '.join(GUARDS)}"
    except Unavailable as reason:
        print(f"{name:6} unavailable: {reason}")
        return device != "cuda"
    except (GuardDisarmed, ImportError) as fault:
        print(f"{name:6} broken: {fault}")
        return False
    print(f"{name:6} {sys.modules[name].__version__:14} {backend.device:5} {guards}")
    return True
