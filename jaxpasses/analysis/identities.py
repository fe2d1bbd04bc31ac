"""The value that a reduction, a scan or a scatter can take in without changing its result."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np


def identity(name: str, dtype: Any, *, keeps_minus_zero: bool = False) -> Any:
    """The identity of the primitive `name`, such as "reduce_max", "cumprod" or "scatter-add"."""
    if name.endswith(("prod", "mul")):
        return 1
    if name.endswith("and"):
        return ~np.zeros((), dtype)
    if name.endswith(("max", "logsumexp", "min")):
        return _extreme(dtype, highest=name.endswith("min"))
    return -0.0 if keeps_minus_zero and name.endswith("add") and jnp.issubdtype(dtype, jnp.floating) else 0


def _extreme(dtype: Any, *, highest: bool) -> Any:
    if dtype == np.bool_:
        return highest
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if highest else jnp.iinfo(dtype).min
    infinity = np.inf if highest else -np.inf
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(infinity, infinity)
    if np.isinf(np.asarray(infinity).astype(dtype)):
        return infinity
    return jnp.finfo(dtype).max if highest else jnp.finfo(dtype).min
