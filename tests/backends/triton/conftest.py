import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def put(backend_on):
    """Gives a tensor's copy on the device, inside the settings of a run."""
    backend = backend_on("torch")
    with backend.evaluating(0, wide=False):
        yield lambda tensor: tensor.to(backend.accelerator)
