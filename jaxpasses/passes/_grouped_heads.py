"""Split a product's batch axis into which repeats were merged. A part of `ShareOperands`.

    dot(q[b, h, d], repeat(k[b, s, g, d], n))   ->   dot(q[b, g, n, d], broadcast(k)[b, s, g, n, d])

Grouped-query attention repeats each head of its cache like this. Apart, the copies can be shared.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.axes import AxisTable, contract
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.transposes import larger_side, see_through_transposes

# For each axis along which a value repeats itself, how many times.
Copies = Mapping[ir.Var, Mapping[int, int]]


def unmerge_repeats(builder: ir.Builder, eqn: ir.Eqn, graph: DependenceGraph, copies: Copies) -> bool:
    """Emit the product `eqn` with such an axis split, if it has one."""
    side = larger_side(eqn)
    source = see_through_transposes(eqn.invars[side], graph)
    merge = graph.definition(source.atom)
    if merge is None or merge.primitive.name not in ("reshape", "tile") or not ir.is_unsharded(merge.invars[0]):
        return False
    signature, repeats = AxisTable()[eqn], _merged_repeats(merge, copies)
    labels = [source.labels(names) if i == side else list(names) for i, names in enumerate(signature.operands)]
    if (
        repeats is None
        or (name := labels[side][repeats[0]]) not in labels[1 - side]
        or name not in signature.results[0]
    ):
        return False
    _, factors, unmerge = repeats

    def split(names: Sequence[Hashable]) -> list[Hashable]:
        return [part for other in names for part in ([(name, 0), (name, 1)] if other == name else [other])]

    def build(values: ir.Values) -> list[Any]:
        other, place = values.read(eqn.invars[1 - side]), labels[1 - side].index(name)
        values[merge.outvars[0]] = unmerge(values.read(merge.invars[0]))
        other = other.reshape(*other.shape[:place], *factors, *other.shape[place + 1 :])
        operands = [other, source.read(values)] if side else [source.read(values), other]
        with ir.located_at(eqn):
            product = contract(eqn, operands, list(map(split, labels)), split(signature.results[0]))
            return [product.reshape(ir.shape(eqn.outvars[0]))]

    builder.emit(eqn.outvars, [merge.invars[0], eqn.invars[1 - side]], build, eqn)
    return True


def _merged_repeats(merge: ir.Eqn, copies: Copies) -> tuple[int, tuple[int, int], Callable[[Any], Any]] | None:
    """The axis that `jnp.repeat` or `jnp.tile` lengthened, its two factors, and how to keep them apart."""
    (operand,), old, new = merge.invars, ir.shape(merge.invars[0]), ir.shape(merge.outvars[0])
    axis = next((axis for axis, (m, n) in enumerate(zip(old, new)) if m != n), 0)
    if not new or not isinstance(operand, ir.Var):
        return None
    if merge.primitive.name == "tile" and old != new and old[axis + 1 :] == new[axis + 1 :]:
        factors = new[axis] // old[axis], old[axis]
        return (
            axis,
            factors,
            lambda x: jnp.broadcast_to(jnp.expand_dims(x, axis), (*old[:axis], factors[0], *old[axis:])),
        )
    merges_two = len(old) == len(new) + 1 and old[axis + 2 :] == new[axis + 1 :] and not merge.params.get("dimensions")
    if merges_two and any(copies[operand].get(a) == old[a] for a in (axis, axis + 1)):
        return axis, (old[axis], old[axis + 1]), lambda x: x
    return None
