"""What the spellings of scatters share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir

COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


def is_plain(scatter: ir.Eqn) -> bool:
    """Whether its combiner is the one of its name, and its types are usual."""
    if scatter.primitive.name == "scatter" and scatter.params["update_jaxpr"] is not None:
        return False
    operand, indices, _ = scatter.invars
    has_usual_types = ir.has_dtype(operand, jnp.number, jnp.bool_) and ir.has_dtype(indices, jnp.int32, jnp.int64)
    return has_usual_types and bool(ir.shape(operand))


def single_axis(scatter: ir.Eqn) -> int | None:
    """The one axis of which each update takes one position, if it spans all others but those of the batch."""
    indexing, shape = ir.Indexing.of(scatter), ir.shape(scatter.invars[0])
    if not is_plain(scatter) or len(indexing.indexed) != 1 or indexing.dropped != indexing.indexed:
        return None
    sizes = ir.slice_sizes(scatter)
    return indexing.indexed[0] if all(sizes[axis] == shape[axis] for axis in indexing.spans()) else None
