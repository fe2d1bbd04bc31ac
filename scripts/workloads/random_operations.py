"""Programs of operations that may be respelled, tiled or rolled. Their speed does not depend on their data."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses.passes.spellings.registry import SPELLINGS
from workloads import random_large, random_small, random_unrolled, random_windows

EXAMPLES = {f"{one.name}_{i}": example for one in SPELLINGS for i, example in enumerate(one.examples)}
_MOST_PRODUCTS = 3e8


@dataclasses.dataclass(frozen=True)
class InContext:
    """An example of a spelling, between two cheap operations, on some lanes or in a loop over them."""

    name: str
    lanes: int
    in_loop: bool
    dtype: str

    def __call__(self, *args):
        def one(args):
            results = EXAMPLES[self.name].fun(*(x * 0.9 + 0.1 for x in args))
            return jax.tree.map(lambda x: x * 3, results)

        return lax.map(one, args) if self.in_loop else jax.vmap(one)(args)

    def arguments(self, rng):
        return [jnp.asarray(rng.normal(size=(self.lanes, *shape)), self.dtype) for shape in EXAMPLES[self.name].shapes]


def spelling(rng):
    name, dtype = str(rng.choice(list(EXAMPLES))), str(rng.choice(["float32"] * 3 + ["bfloat16"]))
    return InContext(name, int(rng.choice([1, 2, 8])), bool(rng.integers(2)), dtype)


def window(rng):
    drawn = random_windows.draw(rng)
    return drawn if drawn.products <= _MOST_PRODUCTS else window(rng)


KINDS = {"spelling": spelling, "window": window, "small": random_small.draw}
KINDS |= {"large": random_large.draw, "unrolled": random_unrolled.draw}


def arguments(operation):
    return operation.arguments(np.random.default_rng(0))
