"""Split a product's batch axis into which repeats were merged. A part of `ShareOperands`.

    dot(q[b, h, d], repeat(k[b, s, g, d], n))   ->   dot(q[b, g, n, d], broadcast(k)[b, s, g, n, d])

Grouped-query attention repeats each head of its cache like this. Apart, the copies can be shared.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.copies import Copies
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.views import Step
from jaxpasses.emit.moving import contract, converted_source
from jaxpasses.rewriting import Offer
from jaxpasses.targets.prices.layouts import larger_side


class _Repeats(NamedTuple):
    """The axis that `jnp.repeat` or `jnp.tile` lengthened, and its two factors."""

    axis: int
    factors: tuple[int, int]


def unmerge_repeats(dot: ir.Eqn, copies: Copies, graph: Graph) -> Offer | None:
    side = larger_side(dot)
    cache = graph.view(dot.invars[side], Step.TRANSPOSE | Step.CAST)
    merge = graph.producer(cache.source)
    if merge is None or (repeats := _merged_repeats(merge, copies)) is None:
        return None
    signature = graph.axes[dot]
    labels: list[Sequence[Hashable]] = list(signature.operands)
    labels[side] = cache.labels(labels[side])
    heads = labels[side][repeats.axis]
    if heads not in labels[1 - side] or heads not in signature.results[0]:
        return None

    def split(names: Sequence[Hashable]) -> list[Hashable]:
        return [part for name in names for part in ([(heads, 0), (heads, 1)] if name == heads else [name])]

    def build(values: ir.Values) -> list[Any]:
        other, place = values.read(dot.invars[1 - side]), labels[1 - side].index(heads)
        operands = [other.reshape(*other.shape[:place], *repeats.factors, *other.shape[place + 1 :])]
        values[merge.outvars[0]] = _unmerged(merge, repeats, values.read(merge.invars[0]))
        operands.insert(side, converted_source(cache, values))
        with ir.located_at(dot):
            product = contract(dot, operands, list(map(split, labels)), split(signature.results[0]))
            return [product.reshape(ir.shape(dot.outvars[0]))]

    return Offer.replaying(build, [merge.invars[0], dot.invars[1 - side]], at=dot)


def _merged_repeats(merge: ir.Eqn, copies: Copies) -> _Repeats | None:
    name = merge.primitive.name
    if name not in ("reshape", "tile") or not isinstance(merge.invars[0], ir.Var):
        return None
    old, new = ir.shape(merge.invars[0]), ir.shape(merge.outvars[0])
    if not new or old == new or not ir.is_unsharded(merge.invars[0]):
        return None
    axis = next((axis for axis, (m, n) in enumerate(zip(old, new)) if m != n), 0)
    if name == "tile":
        return _Repeats(axis, (new[axis] // old[axis], old[axis])) if old[axis + 1 :] == new[axis + 1 :] else None
    merges_two = len(old) == len(new) + 1 and old[axis + 2 :] == new[axis + 1 :] and not merge.params["dimensions"]
    if merges_two and any(copies[merge.invars[0]].get(factor) == old[factor] for factor in (axis, axis + 1)):
        return _Repeats(axis, (old[axis], old[axis + 1]))
    return None


def _unmerged(merge: ir.Eqn, repeats: _Repeats, operand: Any) -> Any:
    if merge.primitive.name == "reshape":
        return operand
    axis, shape = repeats.axis, operand.shape
    return jnp.broadcast_to(jnp.expand_dims(operand, axis), (*shape[:axis], repeats.factors[0], *shape[axis:]))
