import pytest
import torch

from gradharness import accelerator, guard
from tests.checks.numeric import result_of, said

pytestmark = pytest.mark.filterwarnings("ignore:.*Disabling autocast")

X = torch.eye(2)


def under_autocast(**keywords):
    def f(x):
        with torch.autocast("cuda", **keywords):
            return x @ x

    return f


def test_autocast_for_cuda_is_skipped_on_lazy(on_lazy):
    result = result_of(under_autocast(), X, device="sim")
    assert result.outcome == "skipped"
    assert "has no autocast" in result.reason
    assert result_of(under_autocast(enabled=False), X, device="sim").outcome == "passed"


def test_a_decorator_that_has_forgotten_what_it_was_asked_gets_a_note():
    accelerator("torch", "sim")
    older = torch.autocast("cuda", enabled=False)
    del older.requested_by_user
    assert "does nothing" in said(result_of(older(torch.sin), X, device="sim"))


def test_code_may_ask_about_autocast():
    def f(x):
        assert torch.get_autocast_dtype(x.device.type) == torch.float16
        return x.half() if torch.is_autocast_enabled(device_type=x.device.type) else x.cos()

    result = result_of(f, X, device="sim", checks="second_order")
    assert (result.outcome, result.checks["gradient"]) == ("passed", "passed"), said(result)
    with guard("torch", device="sim", allow={"transfer": 1}):
        assert f(X.to(accelerator("torch"))).dtype == torch.float32
    assert type(torch.is_autocast_enabled) is type(len)
