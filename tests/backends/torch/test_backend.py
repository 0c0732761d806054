import subprocess
import sys
from typing import get_args

import numpy as np
import pytest

from gradharness.core.dtypes import round_to
from gradharness.core.leaves import Leaf
from gradharness.core.names import DType, Layout

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", get_args(DType))
@pytest.mark.parametrize("layout", get_args(Layout))
def test_a_leaf_comes_back_as_it_went(backend, dtype, layout):
    values = round_to(np.broadcast_to(np.arange(12).reshape(3, 2, 2) % 5, (2, 3, 2, 2)), dtype)
    tensor = backend.put(Leaf("x", values, dtype, layout=layout))
    assert (backend.layout_of(tensor), backend.describe(tensor).dtype) == (layout, dtype)
    assert tensor.device == backend.accelerator
    np.testing.assert_array_equal(backend.fetch(tensor), values, strict=True)


def test_the_default_path_imports_neither_sympy_nor_the_compiler(device):
    script = f"""
import sys, torch, gradharness
from gradharness.backends import get_backend
gradharness.check(torch.nn.Linear(2, 2), torch.ones(2), device={device!r})
get_backend("torch", {device!r}).count_operations(lambda xs: [xs[0] * 2], [torch.ones(2)])
print(sorted({{"sympy", "torch._dynamo"}} & set(sys.modules)))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "[]\n"
