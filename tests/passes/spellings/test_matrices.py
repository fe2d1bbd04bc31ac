"""Small linear algebra that is written out is as accurate as LAPACK's, and finite in the same places."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import count, find, normal, refusal
from jax import lax
from spelled import assert_alike

from jaxpasses import explain, optimize, passes
from jaxpasses.analysis.marks import is_fallback
from jaxpasses.targets.model import releases

WRITTEN_OUT = passes.Respell(prefer=["elimination", "cholesky_by_columns", "substitution"])
FORMS = {"arrays": [WRITTEN_OUT], "entries": [WRITTEN_OUT, passes.SplitShortAxes(min_gain=0)]}
each_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    monkeypatch.setattr(releases, "fuses_across_barriers", lambda: False)


def conditioned(condition, size, count=400):
    left, right = (scipy.stats.ortho_group.rvs(size, count, random_state=seed) for seed in (0, 1))
    return left * np.geomspace(1, 1 / condition, size) @ right


def singular(size, count=600):
    """Rounding decides which of these LAPACK takes for singular. Most of the batch is not."""
    rng = np.random.default_rng(size)
    matrices = conditioned(3, size, count)
    matrices[::9] = rng.integers(-5, 6, (len(matrices[::9]), size, size - 1)) @ rng.integers(-3, 4, (size - 1, size))
    matrices[1::9, -1] = matrices[1::9, 0]
    matrices[[2, 3, 4], 0, 0] = np.nan, np.inf, 0
    matrices[5] = 0
    return matrices.astype(np.float32)


@each_form
@pytest.mark.sweep
@pytest.mark.parametrize(("size", "dtype"), [(3, "float32"), (2, "float32"), (4, "float64"), (7, "float32")])
def test_errors_are_no_larger_than_lapacks(size, dtype, form):
    with jax.enable_x64(dtype == "float64"):
        solvers = optimize(jnp.linalg.solve, passes=FORMS[form], verify=True), jax.jit(jnp.linalg.solve)
        for condition in np.geomspace(1, 0.01 / np.finfo(dtype).eps, 5):
            a, x = conditioned(condition, size, 3000).astype(dtype), normal(0, 3000, size, 1).astype(np.longdouble)
            b = (a @ x).astype(dtype)
            ours, lapacks = (np.linalg.norm(np.asarray(solve(a, b)) - x, axis=1).mean() for solve in solvers)
            assert ours <= 1.15 * lapacks


@each_form
@pytest.mark.parametrize("size", [2, 3, 4, 6])
@pytest.mark.parametrize("fun", [jnp.linalg.inv, jnp.linalg.cholesky])
@pytest.mark.sweep
def test_results_are_finite_exactly_where_lapacks_are(fun, size, form):
    a = singular(size)
    with np.errstate(invalid="ignore"):
        a = a @ a.mT if fun is jnp.linalg.cholesky else a
    got, want = optimize(fun, passes=FORMS[form], verify=True)(a), jax.jit(fun)(a)
    are_finite = np.isfinite(want).all((1, 2))
    assert 0 < are_finite.sum() < len(a)
    np.testing.assert_array_equal(np.isfinite(got).all((1, 2)), are_finite)
    np.testing.assert_allclose(got[6::9], want[6::9], atol=1e-4)


@each_form
def test_pivots_are_lapacks_also_on_ties(form):
    a = np.random.default_rng(0).choice([-2.0, -1.0, 1.0, 2.0], (200, 3, 3)).astype(np.float32)
    a = a[abs(np.linalg.det(a)) > 0.5]
    assert_alike(optimize(lax.linalg.lu, passes=FORMS[form])(a), jax.jit(lax.linalg.lu)(a))


def test_every_kind_of_triangular_solve_reads_only_its_triangle():
    a, b = normal(0, 50, 3, 3) + 4 * np.eye(3, dtype=np.float32), normal(1, 50, 3, 3)

    def fun(a, b):
        for left, lower, transposed, unit in itertools.product([False, True], repeat=4):
            is_read = np.tri(3, k=-unit, dtype=bool)
            own = jnp.where(is_read if lower else is_read.T, a, np.nan)
            options = {"left_side": left, "lower": lower, "transpose_a": transposed, "unit_diagonal": unit}
            yield lax.linalg.triangular_solve(own, b, **options)

    fast = optimize(lambda *args: list(fun(*args)), passes=WRITTEN_OUT)
    assert count(explain(fast)(a, b).after, "triangular_solve") == 0
    assert_alike(fast(a, b), list(fun(a, b)))


def density(a, x):
    return jax.scipy.stats.multivariate_normal.logpdf(x, 0 * x, a @ a.mT).sum()


def log_determinant(a, x):
    return (jnp.linalg.slogdet(a)[1] * x[:, 0]).sum()


def solution(a, x):
    return jnp.sin(jnp.linalg.solve(a, x[..., None])).sum()


@pytest.mark.parametrize("loss", [density, log_determinant, solution])
def test_what_is_built_on_them_calls_lapack_only_in_doubt(loss):
    args = conditioned(2, 4, 2000).astype(np.float32), normal(0, 2000, 4)
    fun = jax.value_and_grad(loss, (0, 1))
    after = explain(fun)(*args).after
    assert all(is_fallback(eqn) for eqn in after.eqns if eqn.primitive.name in ("lu", "cholesky", "triangular_solve"))
    assert find(after, "cond")
    assert_alike(optimize(fun, verify=True)(*args), jax.jit(fun)(*args))


@pytest.mark.parametrize(
    "a", [normal(0, 100, 16, 16), normal(0, 100, 3, 4), normal(0, 100, 3, 3) * 1j], ids=["large", "wide", "complex"]
)
def test_other_matrices_stay_with_lapack(a):
    refusal(WRITTEN_OUT, lax.linalg.lu, a)


def test_one_matrix_outside_a_loop_stays_with_lapack():
    refusal(passes.Respell(), jnp.linalg.inv, normal(0, 3, 3))
