import pytest

from gradharness.backends import get_backend
from gradharness.core.errors import Unavailable
from gradharness.core.names import BACKENDS
from tests.project import Project


@pytest.fixture(scope="session")
def device(request):
    """Where the guarded tests run: the real GPU under `make test-gpu`, else the simulated one."""
    return "cuda" if request.config.getoption("--grad-device") == "cuda" else "sim"


@pytest.fixture
def real_gpu(device):
    if device != "cuda":
        pytest.skip("needs a real GPU")


@pytest.fixture(scope="session")
def backend_on(device):
    """Gives a backend by name. Only CuPy may be missing, and only where there is no GPU."""

    def get(name):
        try:
            return get_backend(name, device)
        except Unavailable as reason:
            if name == "cupy" and device != "cuda":
                pytest.skip(str(reason))
            raise

    return get


@pytest.fixture(params=BACKENDS)
def backend(request, backend_on):
    return backend_on(request.param)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project")
