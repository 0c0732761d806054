import pytest

from gradharness import accelerator, guard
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


@pytest.fixture
def on_lazy():
    if accelerator("torch", "sim").type != "lazy":
        pytest.skip("is about `lazy`, and test_lazy.py runs it there")


@pytest.fixture
def cuda(backend):
    """A real GPU or the simulated one of type `cuda`, with `torch.cuda` answering for it."""
    if backend.accelerator.type != "cuda":
        pytest.skip("the simulated device is `lazy` here")
    with backend.evaluating(0, wide=False):
        yield backend.accelerator
