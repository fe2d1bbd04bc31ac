"""Writes that take effect only under a mask, and the test of what lies beside a mask."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import axes
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.identities import identity
from jaxpasses.analysis.marks import OWN_TEST
from jaxpasses.emit.parts import spread


@OWN_TEST.scope()
def all_finite(values: Iterable[Any]) -> Any:
    is_finite = jnp.array(True)
    for value in values:
        is_finite &= jnp.isfinite(value).all()
    return is_finite


def can_be_masked(eqn: ir.Eqn) -> bool:
    name = eqn.primitive.name
    if name == "scatter":
        return eqn.params["update_jaxpr"] is None  # `.at[].apply` brings a function
    # An update that combines needs a value that changes nothing, which only the usual dtypes are sure to have.
    usual = (jnp.bool_, jnp.integer, jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
    return name == "dynamic_update_slice" or (name in WRITES and ir.has_dtype(eqn.invars[0], *usual))


def masked_write(write: ir.Eqn, operands: list[Any], flags: jax.Array, flag_axes: Sequence[int]) -> Any:
    """Apply a write that changes nothing where the flags are off. They lie along `flag_axes` of the buffer."""
    name, position = write.primitive.name, ir.update_position(write)
    buffer, update = operands[0], jnp.asarray(operands[position])
    labels, _ = axes.label(write)
    flag_labels = [labels[0][axis] for axis in flag_axes]
    if None not in flag_labels:
        mask = spread(flags, update.shape, [labels[position].index(label) for label in flag_labels])
    else:
        thin = [size if axis in flag_axes else 1 for axis, size in enumerate(buffer.shape)]
        mask = jnp.broadcast_to(_read_back(write, spread(flags, thin, flag_axes), operands), update.shape)
    if name in ("scatter", "dynamic_update_slice"):
        idle = _read_back(write, buffer, operands)
    else:
        idle = jnp.full_like(update, np.array(identity(name, update.dtype, keeps_minus_zero=True), update.dtype))
    operands[position] = lax.select(mask, update, idle)
    return ir.bind(write, operands)[0]


def _read_back(write: ir.Eqn, array: Any, operands: Sequence[Any]) -> Any:
    """The elements of `array` that `write` goes to. Along a dimension of size 1, every index finds that one."""
    if write.primitive.name == "dynamic_update_slice":
        sizes = np.minimum(array.shape, jnp.shape(operands[1])).tolist()
        return lax.dynamic_slice(array, operands[2:], sizes, allow_negative_indices=False)
    indexing, whole = ir.Indexing.of(write), ir.shape(write.invars[0])
    sizes = list(map(min, array.shape, ir.slice_sizes(write)))
    shape = [whole[axis] if axis in indexing.batched else size for axis, size in enumerate(array.shape)]
    return lax.gather(jnp.broadcast_to(array, shape), operands[1], indexing.for_gather(), sizes, mode="clip")
