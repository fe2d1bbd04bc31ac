import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, find, normal, refusal, run_pass

from jaxpasses import ir
from jaxpasses.passes import ComputeParts

PARTS = ComputeParts(min_gain=0)
A, B = normal(0, 12, 5), normal(1, 5, 12)

DIAGONALS = {
    "diag": lambda a, b: jnp.diag(a @ b),
    "above": lambda a, b: jnp.diagonal(a @ b, 2),
    "below": lambda a, b: jnp.diagonal(jnp.exp(a @ b[:, :9]), -5),
    "indexed": lambda a, b: (a @ b)[jnp.arange(12), jnp.arange(12)],
    "diag_indices": lambda a, b: (a @ b)[jnp.diag_indices(12)],
    "kernel": lambda a, b: jnp.diag(jnp.exp(-((a[:, None] - b.T) ** 2).sum(-1)) - a @ b),
    "trace": lambda a, b: jnp.trace(a @ b),
    "trace_above": lambda a, b: jnp.trace(a @ b, 3),
    "trace_below": lambda a, b: jnp.trace(a @ b[:, :7], -6),
    "einsum": lambda a, b: jnp.einsum("ii->i", a @ b),
    "times_eye": lambda a, b: (a @ b * jnp.eye(12, k=1)).sum(0),
    "rows_of_eye": lambda a, b: (jnp.eye(12, k=-2) * (a @ b)).sum(0),
    "vmapped": lambda a, b: jax.vmap(lambda a: jnp.trace(a @ b) + jnp.diag(a @ b))(jnp.stack([a, -a])),
    "batch_between": lambda a, b: jnp.trace(jnp.einsum("ik,nkj->inj", a, jnp.stack([b, -b])), 0, 0, 2),
}


@pytest.mark.parametrize("name", DIAGONALS)
def test_only_the_diagonal_of_a_product_is_computed(name):
    _, after, _ = run_pass(PARTS, DIAGONALS[name], A, B, differentiable=False)
    assert max(ir.size(dot.outvars[0]) for dot in find(after, "dot_general")) <= 24
    assert_agree(PARTS, DIAGONALS[name], (A, B), differentiable=False)


SCALINGS = {
    "right": lambda a, w: a.T @ jnp.diag(w),
    "left": lambda a, w: jnp.diag(w) @ a,
    "between": lambda a, w: a.T @ jnp.diag(w) @ a,
    "above": lambda a, w: jnp.diag(w[2:], 2) @ a,
    "below": lambda a, w: a.T @ jnp.diag(w[3:], -3),
    "transposed": lambda a, w: jnp.diag(w[2:], 2).T @ a,
    "scaled_eye": lambda a, w: (jnp.eye(12) * w) @ a,
    "eye": lambda a, w: jnp.eye(12) @ a,
    "vector": lambda a, w: jnp.diag(w) @ w,
    "vmapped": lambda a, w: jax.vmap(lambda w: jnp.diag(w) @ a)(jnp.stack([w, -w])),
    "integers": lambda a, w: jnp.diag((9 * w).astype(int)) @ (9 * a).astype(int),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_a_product_with_a_diagonal_matrix_is_a_scaling(name):
    _, after, _ = run_pass(PARTS, SCALINGS[name], A, B[0], differentiable=False)
    assert all(ir.shape(atom)[-2:] != (12, 12) for dot in find(after, "dot_general") for atom in dot.invars)
    assert_agree(PARTS, SCALINGS[name], (A, B[0]), differentiable=False)


def test_refusals():
    assert "strict=True" in refusal(PARTS, DIAGONALS["times_eye"], A, B, strict=True)
    refusal(PARTS, lambda a, b: jnp.where(jnp.eye(12, dtype=bool), 0, a @ b).sum(), A, B)
    refusal(PARTS, lambda a, b: jnp.where(jnp.eye(12, dtype=bool), a @ b, 1).sum(), A, B)
    refusal(PARTS, lambda a, b: (1 - jnp.eye(12)) @ a, A, B)
    refusal(PARTS, lambda a, b: (jnp.diag(b[0]) + 1) @ a, A, B)
    refusal(PARTS, lambda a, b: jnp.tril(a @ b).sum(), A, B)


def test_a_count_that_wraps_around_is_no_diagonal():
    def fun(a):
        counts = jnp.arange(300).astype(jnp.uint8)
        return jnp.where(counts[:, None] == counts, a, 0).sum()

    refusal(PARTS, fun, np.ones((300, 300), np.float32))


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_a_scaling_keeps_the_nans_that_the_zeros_of_its_matrix_give(odd):
    spoiled = A.copy()
    spoiled[2, 3] = odd
    assert_agree(PARTS, SCALINGS["left"], (spoiled, B[0]), strict=True)
