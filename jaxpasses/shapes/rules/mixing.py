"""Operations that keep positions apart, and those for which masked padding changes nothing."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import axes, families
from jaxpasses.analysis.identities import identity
from jaxpasses.shapes.padding import NoExactRule, Sizes, fit, is_dynamic

# These iterate until they converge, which garbage may never do.
_ITERATIVE = families.FACTORIZATIONS | families.SAMPLERS | families.ITERATING | {"zeta"}


def by_labels(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    """The table of axes decides: a dynamic axis must reach a result, or be reduced over."""
    name = eqn.primitive.name
    labels, result_labels = axes.label(eqn)
    for atom, names in zip([*eqn.invars, *eqn.outvars], [*labels, *result_labels]):
        if any(is_dynamic(dim) and label is None for dim, label in zip(ir.shape(atom), names)):
            raise NoExactRule.of(eqn)
    shape_param = axes.SHAPE_PARAMS.get(name, [None])[0]
    if any(map(is_dynamic, jax.tree.leaves([value for key, value in eqn.params.items() if key != shape_param]))):
        raise NoExactRule.of(eqn, "with a size as its parameter")

    kept = {label for names in result_labels for label in names}
    for i, (atom, names) in enumerate(zip(eqn.invars, labels)):
        if name in _ITERATIVE and ir.has_dtype(atom, jnp.inexact):
            operands[i] = sizes.mask(operands[i], ir.shape(atom), 1)
        elif reduced := [axis for axis, label in enumerate(names) if label is not None and label not in kept]:
            fill = operands[len(eqn.outvars) + i] if name == "reduce" else identity(name, ir.dtype(atom))
            operands[i] = sizes.mask(operands[i], ir.shape(atom), fill, reduced)
    return ir.bind(eqn, operands, **({shape_param: sizes.shape(eqn.outvars[0])} if shape_param else {}))


def _cumulative(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (atom,), (value,) = eqn.invars, operands
    fill = identity(eqn.primitive.name, ir.dtype(atom))
    return ir.bind(eqn, [sizes.mask(value, ir.shape(atom), fill, [eqn.params["axis"]])])


def _sort(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    """No value sorts after all others, so a leading key puts the padding last."""
    true = sizes.is_true(operands[0].shape, ir.shape(eqn.invars[0]), [eqn.params["dimension"]])
    if true is None:
        return ir.bind(eqn, operands)
    is_padding = jnp.zeros_like(operands[0], bool) | ~true
    return ir.bind(eqn, [is_padding, *operands], num_keys=eqn.params["num_keys"] + 1)[1:]


def _top_k(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    """Ties go to the lower index, so true elements beat padding that equals them."""
    (value,), dims, k = operands, ir.shape(eqn.invars[0]), sizes.padded(eqn.params["k"])
    axis, lowest = eqn.params["axis"], identity("max", value.dtype)
    if jnp.issubdtype(value.dtype, jnp.floating):
        # top_k orders floats by their bits, and puts a NaN with the sign set below -inf.
        lowest = lax.bitcast_convert_type(np.asarray(-1, f"int{8 * value.dtype.itemsize}"), value.dtype)
    value = fit(value, [max(size, k) if i == axis else size for i, size in enumerate(value.shape)])
    return ir.bind(eqn, [sizes.mask(value, dims, lowest, [axis])], k=k)


def _unchanged(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    return ir.bind(eqn, operands)


RULES = {
    **dict.fromkeys(families.CUMULATIVE, _cumulative),
    **dict.fromkeys(["device_put", "layout_constraint", "reshard", "sharding_constraint"], _unchanged),
    "optimization_barrier": _unchanged,
    "dim_as_value": lambda eqn, sizes, _: [jnp.asarray(sizes.true(eqn.params["dim"]), ir.dtype(eqn.outvars[0]))],
    "iota": lambda eqn, sizes, _: ir.bind(eqn, [], shape=sizes.shape(eqn.outvars[0])),
    "sort": _sort,
    "top_k": _top_k,
}
