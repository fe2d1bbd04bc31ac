"""Random Python loops."""

import dataclasses

import jax
import jax.numpy as jnp

# Each takes the state, a trip's own input, shared weights and the trip's number.
STEPS = {
    "layer": lambda x, own, w, i: jnp.tanh(x @ w),
    "input": lambda x, own, w, i: x / 2 + own,
    "time": lambda x, own, w, i: x + jnp.sin(x + 0.1 * i) / 9,
    "norm": lambda x, own, w, i: jax.nn.standardize(x),
    "softmax": lambda x, own, w, i: jax.nn.softmax(x),
    "stencil": lambda x, own, w, i: (x + jnp.roll(x, 1, 1)) @ w,
    "noise": lambda x, own, w, i: x / 2 + jax.random.uniform(jax.random.key(i), x.shape),
    "write": lambda x, own, w, i: x.at[:, i % x.shape[1]].set(own[:, 0]),
}


@dataclasses.dataclass(frozen=True)
class Unrolled:
    """A chain, which may keep each state, or trips that are independent and summed."""

    steps: tuple[str, ...]
    form: str
    trips: int
    rows: int
    width: int
    has_gradient: bool
    dtype: str = "float32"

    def _run(self, w, inputs):
        x, states = inputs[0], []
        for i in range(self.trips):
            x = inputs[i] if self.form == "independent" else x
            for name in self.steps:
                x = STEPS[name](x, inputs[i], w, i)
            states.append(x)
        return x if self.form == "chain" else jnp.stack(states) if self.form == "history" else sum(states)

    def __call__(self, w, inputs):
        if self.has_gradient:
            # Without a phase for each column, a softmax's gradient would cancel down to its rounding.
            phases = jnp.arange(self.width)
            return jax.grad(lambda *args: jnp.sin(self._run(*args) / self.trips + phases).sum(), (0, 1))(w, inputs)
        return self._run(w, inputs)

    def arguments(self, rng):
        w, inputs = rng.normal(size=(self.width,) * 2), rng.normal(size=(self.trips, self.rows, self.width))
        return [jnp.asarray(w / (3 * self.width**0.5), self.dtype), jnp.asarray(inputs, self.dtype)]


def draw(rng):
    return Unrolled(
        tuple(map(str, rng.choice(list(STEPS), rng.integers(1, 4), replace=False))),
        str(rng.choice(["chain", "history", "independent"])),
        int(rng.choice([12, 24, 40])),
        int(rng.choice([1, 16, 128, 512])),
        int(rng.choice([16, 64, 256])),
        bool(rng.integers(2)),
    )
