"""Rules that are written in C++. One test, since each worker that got one would compile them."""

import subprocess
from pathlib import Path

import pytest
import torch

from tests.checks.numeric import failed, result_of, said, with_rule

pytestmark = pytest.mark.gpu

CAUGHT_BY = {
    "none": set(),
    "doubles": {"gradient"},
    "misreads needs": {"gradient"},
    "spends its state": {"repeatable"},
    "writes to g": {"mutation"},
}


@pytest.fixture
def product(tmp_path):
    root, source = Path(torch.__file__).parent, Path(__file__).with_name("extension.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    library = tmp_path / "extension.so"
    subprocess.run(["c++", *flags, source, "-ltorch_cpu", "-lc10", "-o", library], check=True)
    torch.ops.load_library(library)
    return torch.ops.gradharness_tests.product


def test_a_cpp_function_is_tried_as_a_python_one_is(device, product):
    sine = with_rule(torch.sin, lambda g, x: g * x.cos())
    x, w = torch.tensor([0.3, -1.2, 0.8]), torch.tensor([1.5, 0.4, -0.7])

    def judged(fault, then=torch.sin):
        return result_of(lambda x, w: then(product(x, w, fault)), x, w, device=device)

    results = {fault: judged(fault) for fault in CAUGHT_BY}
    assert {fault: failed(result) for fault, result in results.items()} == CAUGHT_BY
    assert results["none"].outcome == "passed"
    for fault in CAUGHT_BY.keys() - {"none"}:
        assert "Product::backward" in said(results[fault]), fault
        assert {found.file for found in results[fault].findings} == {__file__}
    # A Python rule beside it is cleared.
    assert judged("doubles", sine).findings[0].message.endswith("ran: Product::backward")
