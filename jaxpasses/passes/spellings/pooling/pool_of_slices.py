"""Max or min pooling with overlapping windows, as the extreme of some shifted slices.

Windows that do not overlap go to a library, which is fast, and on JAX 0.10.2 drops NaNs.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.identities import identity
from jaxpasses.passes.spellings.pooling.windows import MOST_TAPS, pool, taps
from jaxpasses.passes.spellings.spelling import spelling
from jaxpasses.rewriting.answers import Rewrite

_COMBINE = {"reduce_window_max": lax.max, "reduce_window_min": lax.min}


@spelling(*_COMBINE, examples=[pool((4, 32, 32, 32), 3, 2), pool((4, 32, 32, 32), 3, 1, lax.min)])
def pool_of_slices(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    (result,), name = eqn.outvars, eqn.primitive.name
    sizes, strides = eqn.params["window_dimensions"], eqn.params["window_strides"]
    overlaps = any(size > stride for size, stride in zip(sizes, strides))
    if not overlaps or math.prod(sizes) > MOST_TAPS or not ir.has_dtype(result, jnp.floating, jnp.integer):
        return None

    def build(x: Any) -> Any:
        slices = taps(eqn, jnp.asarray(x), ir.shape(result), identity(name, x.dtype))
        # XLA would compute it again in each of its readers.
        return lax.optimization_barrier(functools.reduce(_COMBINE[name], slices))

    return Rewrite(build, eqn.invars, "this pooling combines shifted slices")
