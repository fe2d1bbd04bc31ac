"""Random programs that make a value for all pairs of two sets of points, and reduce it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

PAIRS = {
    "products": lambda a, b: a @ b.T / a.shape[1],
    "distances": lambda a, b: jnp.square(a[:, None, :3] - b[:, :3]).sum(-1),
    "outer": lambda a, b: a[:, :1] * b[:, 0],
}
STEPS = {
    "exp": lambda z: jnp.exp(-z * z),
    "gelu": jax.nn.gelu,
    "softmax": jax.nn.softmax,
    "cutoff": lambda z: jnp.where(z < 1, z, 0),
    "centre": lambda z: z - z.mean(0),
    "differences": lambda z: jnp.pad(jnp.diff(z), [(0, 0), (0, 1)]),
    "sine": jnp.sin,
}
ENDS = {
    "rows": lambda z, b: z.sum(1),
    "columns": lambda z, b: z.max(0),
    "total": lambda z, b: jnp.square(z).mean(),
    "product": lambda z, b: z @ b,
    "logsumexp": lambda z, b: jax.nn.logsumexp(z, 1),
    "best": lambda z, b: lax.top_k(z, 3)[0],
}


@dataclasses.dataclass(frozen=True)
class Large:
    pairs: str
    steps: tuple[str, ...]
    end: str
    rows: int
    columns: int
    features: int
    has_gradient: bool
    in_loop: bool
    dtype: str = "float32"

    def _reduced(self, a, b):
        z = PAIRS[self.pairs](a, b)
        for name in self.steps:
            z = STEPS[name](z)
        return ENDS[self.end](z, b)

    def __call__(self, a, b):
        fun = jax.grad(lambda a, b: jnp.sin(self._reduced(a, b)).sum(), (0, 1)) if self.has_gradient else self._reduced
        return lax.map(lambda scale: fun(a * scale, b), jnp.array([1, 0.5, 0.7])) if self.in_loop else fun(a, b)

    def arguments(self, rng):
        return [jnp.asarray(rng.normal(size=(count, self.features)), self.dtype) for count in (self.rows, self.columns)]


def draw(rng):
    columns = int(rng.choice([200, 1024, 3000, 16384]))
    return Large(
        str(rng.choice(list(PAIRS))),
        tuple(map(str, rng.choice(list(STEPS), rng.integers(3)))),
        str(rng.choice(list(ENDS))),
        int(rng.choice([3e6, 8e6, 2**24])) // columns,
        columns,
        int(rng.choice([4, 32, 128])),
        bool(rng.integers(2)),
        bool(rng.integers(4) == 0),
    )
