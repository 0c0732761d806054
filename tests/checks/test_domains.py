"""Symmetric and triangular arguments for which the user has stated no `domain`."""

import jax.scipy.linalg
import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, MultivariateNormal
from torch.linalg import cholesky, eigvalsh

from tests.checks.numeric import failed, normal, result_of, said, with_rule

A = torch.tensor(normal(4, 4)).float()
S = A @ A.T + 4 * torch.eye(4)
V = A[0].clone()

RIGHT = {
    "covariance": (lambda s: MultivariateNormal(V, s).log_prob(2 * V), S, "symmetric"),
    "both triangles": (lambda s: eigvalsh(s).log().sum() + s.square().sum(), S, "symmetric"),
    "projected": (lambda s: cholesky(A[:2] @ s @ A[:2].T), S, "symmetric"),
    "identity": (eigvalsh, torch.eye(3), "symmetric"),
    "scale": (
        lambda s: MultivariateNormal(V, scale_tril=s, validate_args=True).log_prob(2 * V),
        cholesky(S),
        "lower",
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_function_of_such_matrices_passes_with_a_note(name):
    f, x, domain = RIGHT[name]
    result = result_of(f, x, device="cpu")
    assert result.outcome == "passed", said(result)
    assert f"to be {domain}" in said(result)


def test_scipys_cholesky_in_jax_passes():
    """It needs the domain in JAX 0.10, and not in 0.12."""
    result = result_of(jax.scipy.linalg.cholesky, jax.numpy.asarray(S.numpy()), device="cpu")
    assert result.outcome == "passed", said(result)


@pytest.mark.parametrize("x", [S, S.tril()])
def test_a_function_of_any_matrix_is_checked_in_every_element(x):
    result = result_of(lambda x: (x @ A).sin(), x, device="cpu")
    assert result.outcome == "passed"
    assert "domain" not in said(result)


def test_a_rule_that_lacks_a_transpose_is_not_excused():
    f = with_rule(lambda s: s * A, lambda g, s: (g * A).T)
    result = result_of(f, S, device="cpu")
    assert failed(result) == {"gradient"}
    assert "domain" not in said(result)


def hooked(change):
    def f(x):
        y = x * 1
        if y.requires_grad:
            y.register_hook(change)
        return y

    return f


def test_nor_is_an_error_within_the_domain():
    scaled = hooked(lambda g: 1.01 * g)
    result = result_of(lambda s: cholesky(A[:2] @ scaled(s) @ A[:2].T), S, device="cpu")
    assert "gradient" in failed(result)


def test_nor_one_in_the_other_triangle_where_f_is_defined():
    result = result_of(hooked(torch.tril), S.tril(), device="cpu")
    assert "gradient" in failed(result)
    assert "that is lower, say so with `domain`" in said(result)


def test_a_label_that_cannot_move_is_named():
    labels = torch.tensor(np.array([0, 1, 1, 0], "float32"))
    result = result_of(
        lambda x, y: Bernoulli(logits=x, validate_args=True).log_prob(y), V, labels, device="cpu"
    )
    assert result.outcome == "inconclusive"
    assert "if y is a label or a mask, leave it out with `wrt`" in result.reason
