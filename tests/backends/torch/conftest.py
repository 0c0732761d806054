import pytest

from gradharness import guard
from gradharness.core.names import GUARDS


@pytest.fixture
def backend(backend_on):
    return backend_on("torch")


@pytest.fixture
def dev(backend):
    return backend.accelerator


@pytest.fixture
def watch(device):
    """A guard that lets every event pass, so that a test can look at them."""
    return guard("torch", device=device, allow=dict.fromkeys(GUARDS, "any"))
