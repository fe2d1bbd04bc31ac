"""What the spellings of sorts share.

JAX sorts floats as if both zeros were equal, and all NaNs equal and last. A subnormal number counts as zero.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.marks import OWN_TEST
from jaxpasses.emit.doubts import all_of
from jaxpasses.passes.spellings.spelling import USUAL_FLOATS


def can_be_ordered(keys: ir.Atom) -> bool:
    return ir.has_dtype(keys, *USUAL_FLOATS, jnp.bool_) or (
        ir.has_dtype(keys, jnp.integer) and ir.dtype(keys).kind in "iu"
    )


@OWN_TEST.scope()
def ordered(keys: Any) -> Any:
    """Signed integers of 32 or 64 bits that sort as the keys do."""
    signed = jnp.int64 if keys.dtype.itemsize == 8 else jnp.int32
    if jnp.issubdtype(keys.dtype, jnp.floating):
        return flipped(_canonical(keys.astype(jnp.promote_types(keys.dtype, jnp.float32))).view(signed))
    if keys.dtype in (jnp.uint32, jnp.uint64):
        return keys.view(signed) ^ jnp.iinfo(signed).min
    return keys.astype(signed)


def flipped(bits: Any) -> Any:
    """Negative floats run the other way. This is its own inverse."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


@OWN_TEST.scope()
def ties_are_alike(floats: Any) -> Any:
    """Whether keys that count as equal have the same bits, so that their order cannot show."""
    bits = f"int{8 * floats.dtype.itemsize}"
    return all_of(_canonical(floats).view(bits) == floats.view(bits))


def _canonical(floats: Any) -> Any:
    return jnp.where(floats != floats, np.nan, jnp.where(floats == 0, 0, floats))
