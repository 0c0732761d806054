"""A storage offset and the conjugate bit, which a kernel has to heed as it does strides."""

import numpy as np
import pytest
import torch

from gradharness.core.leaves import View
from tests.checks.numeric import failed, leaf, result_of, said, with_rule

pytestmark = pytest.mark.gpu

X = torch.linspace(1, 2, 4)
Z = torch.complex(X, -X.flip(0))


def from_the_start(x):
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride(), 0)


def doubled_as_pairs(z):
    return torch.view_as_complex(2 * torch.view_as_real(z))


@pytest.mark.parametrize("layout", ["contiguous", "strided"])
def test_a_view_never_changes_the_values(backend, layout):
    given = leaf([1 + 2j, 3 - 1j], "complex64", layout=layout, view=View(3, conjugated=True))
    tensor = backend.put(given)
    assert backend.view_of(tensor) == given.view
    np.testing.assert_array_equal(backend.fetch(tensor), given.value)


@pytest.mark.parametrize(
    ("rule", "x", "how"),
    [
        (lambda g, x: 2 * from_the_start(g), X, "a cotangent at a storage offset"),
        (lambda g, x: 2 * from_the_start(g), X[0], "a cotangent at a storage offset"),
        (lambda g, x: 2 * g * from_the_start(x) / x, X, "inputs at a storage offset"),
        (lambda g, x: doubled_as_pairs(g), Z, "a cotangent under the conjugate bit"),
    ],
)
def test_a_rule_that_ignores_one(rule, x, how, device):
    result = result_of(with_rule(lambda x: 2 * x, rule), x, device=device)
    assert failed(result) == {"layout"}
    assert result.findings[0].message.startswith(f"with {how},")


def test_a_rule_that_heeds_them_passes(device):
    f = with_rule(lambda z: 2 * z, lambda g, z: doubled_as_pairs(g.resolve_conj()))
    result = result_of(f, Z, device=device)
    assert (result.outcome, result.checks["layout"]) == ("passed", "passed"), said(result)


def test_the_callers_own_view_is_kept(device):
    assert failed(result_of(torch.view_as_real, Z.conj(), device=device)) == {"error"}
    assert result_of(torch.view_as_real, Z, device=device).outcome == "passed"
    result = result_of(lambda x: from_the_start(x) + 0, X[1:], reference=torch.clone, device=device)
    assert "value" in failed(result)


def test_an_input_at_an_offset_is_tried_without_it(device):
    assert "layout" in failed(result_of(lambda x: from_the_start(x) + x, X[1:], device=device))
