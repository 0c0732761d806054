"""`simulate_cuda`: a whole process that believes it has GPUs."""

from gradharness.backends import get_backend
from gradharness.core.errors import Unavailable
from gradharness.core.once import once


@once
def _simulate() -> bool:
    if get_backend("torch").device == "cuda":
        return False
    from gradharness.backends.torch import sim

    if reason := sim.why_not_cuda():
        raise Unavailable(f"CUDA cannot be simulated: {reason}")
    sim.simulating().__enter__()
    return True


def simulate_cuda() -> bool:
    """Give torch two simulated CUDA GPUs for the rest of the process, unless it has a real one.

    Call it before the imports that ask for a GPU. Returns whether CUDA is now simulated.
    """
    return _simulate()
