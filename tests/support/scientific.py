"""Linear algebra, searches and signals, as functions of one vector with a dynamic length."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg, signal, stats

GRID = np.linspace(-2, 2, 7, dtype=np.float32)
KEY = jax.random.key(0)


def covariance(t):
    return jnp.exp(-((t[:, None] - t) ** 2)) + jnp.eye(t.shape[0])


def general(t):
    """Its large elements are off the diagonal, so that LU swaps rows."""
    return jnp.sin(3 * t[:, None] * (t + 1)) / 4 + 3 * jnp.eye(t.shape[0])[::-1]


MATRICES = {
    "cholesky": lambda t: (jnp.linalg.cholesky(covariance(t)), linalg.cho_solve(linalg.cho_factor(covariance(t)), t)),
    "lu": lambda t: (linalg.lu(general(t)), linalg.lu_solve(linalg.lu_factor(general(t)), t)),
    "triangular": lambda t: [linalg.solve_triangular(covariance(t), t, lower=lower) for lower in (False, True)],
    "solve": lambda t: (jnp.linalg.solve(general(t), t), jnp.linalg.inv(general(t))),
    "slogdet": lambda t: tuple(jnp.linalg.slogdet(general(t))),
    "density": lambda t: stats.multivariate_normal.logpdf(t, 0 * t, covariance(t)),
}
SIGNALS = {
    "digitize": lambda t: (jnp.digitize(GRID, jnp.sort(t)), jnp.digitize(t, GRID), jnp.histogram(t, GRID)[0]),
    "interp": lambda t: (jnp.interp(GRID, jnp.sort(t), t), jnp.interp(t, GRID, GRID**2)),
    "choice": lambda t: [jax.random.choice(KEY, t, (5,), again, jax.nn.softmax(t)) for again in (False, True)],
    "choice_of_an_index": lambda t: jax.random.choice(KEY, t.shape[0], t.shape, p=jax.nn.softmax(t)),
    "convolve": lambda t: [jnp.convolve(t, GRID, mode) for mode in ("full", "same", "valid")],
    "scipy_convolve": lambda t: signal.convolve(t, GRID, "valid"),
}
