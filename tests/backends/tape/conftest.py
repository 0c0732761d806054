import pytest

from gradharness.backends import get_backend


@pytest.fixture
def on_device(device, backend_on):
    """The tape on a device: CuPy where there is a GPU, else the simulated one."""
    return backend_on("cupy" if device == "cuda" else "numpy")


@pytest.fixture(params=["device", "host"])
def tape(request, on_device):
    return on_device if request.param == "device" else get_backend("numpy", "cpu")
