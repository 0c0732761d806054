import subprocess
import sys

import pytest
import torch
from torch.nn.functional import binary_cross_entropy

from gradharness import accelerator, check, guard
from gradharness.backends.torch.device_asserts import raising_on_host

AT_THE_EDGE = {
    "binary_cross_entropy": lambda p: binary_cross_entropy(p / 2 + 0.25, p),
    "bernoulli_.Tensor": lambda p: p * torch.bernoulli(p),
    "multinomial": lambda p: p[torch.multinomial(p, 2)],
    "poisson": lambda p: p + 0 * torch.poisson(p),
}


@pytest.mark.parametrize("name", AT_THE_EDGE)
def test_only_a_value_out_of_range_is_stopped_before_its_kernel(name):
    f, p = AT_THE_EDGE[name], torch.tensor([0, 0.5, 1])
    torch.manual_seed(0)
    plain = f(p)
    with raising_on_host("CPU"):
        torch.manual_seed(0)
        assert torch.equal(f(p), plain)
        with pytest.raises(RuntimeError, match=f"{name} takes values between 0 and"):
            f(p - 0.125)


def test_a_guard_sees_no_read_of_ours():
    on = accelerator("torch", "sim")
    with raising_on_host(), guard("torch", device="sim") as seen:
        torch.poisson(torch.ones(2, device=on))
    assert not seen.events


@pytest.mark.gpu
@pytest.mark.parametrize("name", AT_THE_EDGE)
def test_an_input_at_the_edge_of_its_range_leaves_the_device_usable(name, device):
    assert check(AT_THE_EDGE[name], torch.tensor([0, 0.5, 1]), device=device, allow="any")
    assert check(torch.sin, torch.ones(2), device=device)


BAD_INDEX = """
import sys, torch, gradharness

try:
    table, ids = torch.nn.Embedding(int(sys.argv[1]), 512), torch.tensor([5000])
    gradharness.check(lambda table, ids: table(ids).sum(), table, ids, device=sys.argv[2])
except gradharness.CheckFailed as failure:
    print(*(f"{x.check} {x.fault} {x.line} {x.message}" for x in failure.result.findings))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4, 4096])
def test_an_index_out_of_range_is_the_fault_of_f(rows, device, tmp_path):
    (script := tmp_path / "script.py").write_text(BAD_INDEX)
    command = [sys.executable, script, str(rows), device]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.stdout.startswith("error code 6 "), finished.stderr
    assert ("device-side assert" if device == "cuda" else "out of range") in finished.stdout
