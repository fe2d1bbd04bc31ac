"""Random scientific programs: work on points and small matrices, in a batch or in a loop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _steady(m):
    return jnp.tanh(m) + 2 * len(m) * jnp.eye(len(m), dtype=m.dtype)


# Each takes a vector and a square matrix, and gives two others.
STEPS = {
    "normalize": lambda v, m: (v / jnp.linalg.norm(v), m),
    "rotate": lambda v, m: (m @ v, m),
    "compose": lambda v, m: (v, m @ m.T / len(m)),
    "outer": lambda v, m: (v, m + jnp.outer(v, v) / 4),
    "trace": lambda v, m: (v * jnp.tanh(jnp.trace(m)), m),
    "extreme": lambda v, m: (v - m.max(1), m),
    "squash": lambda v, m: (jnp.sin(v), jnp.tanh(m)),
    "softmax": lambda v, m: (jax.nn.softmax(v), m),
    "power": lambda v, m: (v * (v @ v + 1) ** -1.5, m),
    "wrap": lambda v, m: (jnp.sin(jnp.mod(v + 9, 2 * np.pi)), m),
    "solve": lambda v, m: (jnp.linalg.solve(_steady(m), v), m),
    "invert": lambda v, m: (v, jnp.linalg.inv(_steady(m))),
    "whiten": lambda v, m: (jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(_steady(m)), v, lower=True), m),
    "determinant": lambda v, m: (v + jnp.linalg.slogdet(_steady(m))[1] / 9, m),
    "scatter": lambda v, m: (v.at[np.arange(len(v)) // 2].add(m[0]), m),
    "sort": lambda v, m: (jnp.sort(v), m),
}


@dataclasses.dataclass(frozen=True)
class Small:
    """Some steps on `lanes` pairs at once, for each of `trips` inputs. 0 stands for no batch, and for no loop."""

    steps: tuple[str, ...]
    size: int
    lanes: int
    trips: int
    has_gradient: bool
    dtype: str

    def _each(self, v, m):
        for name in self.steps:
            v, m = STEPS[name](v, m)
        return v, m

    def _run(self, v, m):
        step = jax.vmap(self._each) if self.lanes else self._each
        if not self.trips:
            return step(v, m)
        return lax.scan(lambda state, m: (jnp.tanh(step(state / 4 + v, m)[0]), step(state, m)[1].mean()), v, m)

    def __call__(self, v, m):
        if not self.has_gradient:
            return self._run(v, m)
        return jax.grad(lambda *args: sum(jnp.sin(x + 1).sum() for x in self._run(*args)), (0, 1))(v, m)

    def arguments(self, rng):
        v = (*[self.lanes] * bool(self.lanes), self.size)
        m = (*[self.trips] * bool(self.trips), *v, self.size)
        return [jnp.asarray(rng.normal(size=shape) / 2, self.dtype) for shape in (v, m)]


def draw(rng):
    trips = int(rng.choice([0, 0, 20, 500]))
    lanes = int(rng.choice({0: [500, 5000, 50_000], 20: [30, 300, 3000], 500: [0, 0, 4, 30]}[trips]))
    steps = tuple(map(str, rng.choice(list(STEPS), rng.integers(1, 5))))
    # On two cores, JAX 0.10.2 hangs if LAPACK is given two large batches at once.
    if jax.__version_info__ < (0, 11) and not {"solve", "invert", "whiten", "determinant"}.isdisjoint(steps):
        lanes = min(lanes, 500)
    dtype = str(rng.choice(["float32"] * 3 + ["float64"]))
    return Small(steps, int(rng.choice([2, 3, 3, 4, 6, 10])), lanes, trips, bool(rng.random() < 0.3), dtype)
