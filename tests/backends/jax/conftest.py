import inspect

import jax
import numpy as np
import pytest

from gradharness.hooking.recorder import Recorder
from gradharness.run.allowances import tally
from gradharness.run.arming import watching


@pytest.fixture
def backend(backend_on):
    """JAX, under the settings of an evaluation, in which it compiles quickly."""
    backend = backend_on("jax")
    with backend.evaluating(0, wide=False):
        yield backend


@pytest.fixture
def host(backend):
    return jax.devices("cpu")[0]


@pytest.fixture
def x(backend):
    return jax.device_put(np.array([1, -2, 3, 4], np.float32), backend.accelerator)


@pytest.fixture
def watch(backend):
    """Runs a function under the hooks, and gives the recorder."""

    def run(function, *args):
        recorder = Recorder()
        with watching(backend, recorder):
            jax.block_until_ready(function(*args))
        return recorder

    return run


@pytest.fixture
def events(watch):
    """Runs a function, and gives (check, phase, count) for each read of an element, fused or not,
    and for each other event that is not a note."""

    def run(function, *args):
        seen = tally(watch(function, *args).events)
        kept = [event for event in seen if not event.note or event.check == "scalar_index"]
        return [(event.check, event.phase, event.count) for event in kept]

    return run


@pytest.fixture
def marked_line():
    """The number of the line that ends in `# here` in a function."""

    def find(function):
        lines, first = inspect.getsourcelines(function)
        return first + next(i for i, line in enumerate(lines) if line.endswith("# here\n"))

    return find
