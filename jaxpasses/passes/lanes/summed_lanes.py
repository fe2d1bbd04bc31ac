"""Sum over the lanes inside a product, and not after it. A part of `ShareOperands`.

    where(p, outer(a, b), 0).sum(lanes)   ->   where(p, a, 0).T @ where(p, b, 0)

The gradient of weights that `vmap` has copied is built like this: one whole gradient for each lane.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes import Signature
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.views import Step, View
from jaxpasses.emit.moving import contract
from jaxpasses.emit.parts import only_flagged
from jaxpasses.emit.resizing import resize
from jaxpasses.rewriting import Offer, Proposal, Site
from jaxpasses.targets.prices import lanes

_LINEAR = families.REARRANGING.union("add add_any concatenate convert_element_type copy neg rev slice sub".split())
_DEEPEST = 32

# Gives a sum over the lanes, whose axis stays with size 1. The flags say which lanes count, or are None for all.
_Sum = Callable[[ir.Values, Any], Any]


def sum_within_products(total: ir.Eqn, site: Site) -> Proposal:
    (terms,), graph = total.invars, site.graph
    if not ir.has_dtype(terms, jnp.inexact) or not has_plain_arrays(total):
        return None
    for axis in total.params["axes"]:
        search = _Search(graph, ir.shape(terms)[axis])
        summed = search.sum(terms, axis, 0)
        if search.products and search.count > 1:
            return Offer.replaying(
                functools.partial(_finished, total, summed),
                search.reads,
                f"sums {search.count} lanes inside {search.products[0].primitive.name}, and stores no result for each",
                price=functools.partial(lanes.summing_within, search.products),
            )
    return None


def _finished(total: ir.Eqn, summed: _Sum, values: ir.Values) -> list[Any]:
    return ir.bind(total, [summed(values, None)])


@dataclasses.dataclass
class _Search:
    """Walks back from a sum through linear work that nothing else reads."""

    graph: Graph
    count: int
    reads: list[ir.Atom] = dataclasses.field(default_factory=list)
    products: list[ir.Eqn] = dataclasses.field(default_factory=list)

    def sum(self, atom: ir.Atom, axis: int, depth: int) -> _Sum:
        graph, eqn = self.graph, self.graph.producer(atom)
        is_private = isinstance(atom, ir.Var) and len(graph.users(atom)) == 1 and atom not in graph.order.results
        may_enter = eqn and is_private and depth < _DEEPEST and len(eqn.outvars) == 1 and has_plain_arrays(eqn)
        if eqn and may_enter and (found := self._through(eqn, axis, depth + 1)):
            return found
        self.reads.append(atom)

        def as_written(values: ir.Values, flags: Any) -> Any:
            blocks = _kept(_split(values.read(atom), axis, self.count), axis, flags)
            return lax.reduce_sum(blocks, [axis])

        return as_written

    def _through(self, eqn: ir.Eqn, axis: int, depth: int) -> _Sum | None:
        name, signature = eqn.primitive.name, self.graph.axes[eqn]
        if name == "select_n":
            return self._selected(eqn, axis, depth)
        if name == "conv_general_dilated":
            groups = sorted([eqn.params["feature_group_count"], eqn.params["batch_group_count"]])
            has_lanes = groups == [1, self.count] and axis == eqn.params["dimension_numbers"].out_spec[1]
            return self._product(eqn, functools.partial(_convolution, eqn, self.count)) if has_lanes else None
        label = signature.results[0][axis]
        if label is None or signature.blocks[label] % self.count or not ir.has_dtype(eqn.invars[0], jnp.inexact):
            return None
        if name == "pad" and self.graph.constant(eqn.invars[1]) == 0:
            inner = self.sum(eqn.invars[0], axis, depth)
            return lambda *args: ir.bind(eqn, [inner(*args), ir.full_like(eqn.invars[1], 0)])[0]
        if any(label not in labels for labels in signature.operands):
            return None
        axes = [labels.index(label) for labels in signature.operands]
        if name in _LINEAR:
            sums = [self.sum(atom, own, depth) for atom, own in zip(eqn.invars, axes)]
            scales = {label: Fraction(1, self.count)}
            return lambda *args: resize(self.graph.axes, eqn, [one(*args) for one in sums], scales)[0]
        if signature.blocks[label] != self.count:
            return None
        if name == "dot_general":
            return self._product(eqn, functools.partial(_dot, eqn, signature, axes))
        if name == "scatter-add" and self.graph.constant(eqn.invars[0]) == 0 and axis in ir.Indexing.of(eqn).batched:
            return self._product(eqn, functools.partial(_scatter, eqn, axes))
        return None

    def _product(self, eqn: ir.Eqn, summed: _Sum) -> _Sum | None:
        if ir.has_algorithm(eqn) or not lanes.is_worth_summing_within(eqn):
            return None
        self.reads += eqn.invars[-2:]
        self.products.append(eqn)
        return summed

    def _selected(self, select: ir.Eqn, axis: int, depth: int) -> _Sum | None:
        which, *cases = select.invars
        view, is_zero = self.graph.view(which, Step.SPREAD), [self.graph.constant(case) == 0 for case in cases]
        if len(cases) != 2 or not any(is_zero) or not ir.has_dtype(which, jnp.bool_):
            return None
        if view.axes != (axis,) or view.shape != (self.count,):
            return None
        case = int(is_zero[0])
        inner = self.sum(cases[case], axis, depth)
        self.reads.append(view.source)
        return lambda values, flags: inner(values, _taking(view, case, values) & (True if flags is None else flags))


def _taking(view: View, case: int, values: ir.Values) -> Any:
    return (jnp.ravel(values.read(view.source)) != 0) == (bool(case) != view.negated)


def _split(value: Any, axis: int, count: int) -> Any:
    return value.reshape(*value.shape[:axis], count, -1, *value.shape[axis + 1 :])


def _kept(value: Any, axis: int, flags: Any) -> Any:
    """Both factors are zeroed, so that a NaN in a lane that does not count stays out, as it did."""
    if flags is None:
        return value
    return only_flagged(value, axis, jnp.repeat(flags, value.shape[axis] // len(flags)))


def _dot(eqn: ir.Eqn, signature: Signature, axes: Sequence[int], values: ir.Values, flags: Any) -> Any:
    label, (result,) = signature.operands[0][axes[0]], signature.results
    operands = [_kept(values.read(atom), axis, flags) for atom, axis in zip(eqn.invars, axes)]
    product = contract(eqn, operands, signature.operands, [name for name in result if name != label])
    return lax.expand_dims(product, [result.index(label)])


def _convolution(eqn: ir.Eqn, count: int, values: ir.Values, flags: Any) -> Any:
    """Each lane is a group. Without groups, the lanes join the features that are summed."""
    (batch, features, *_), (made, summed, *_), _ = eqn.params["dimension_numbers"]

    def joined(atom: ir.Atom, grouped: int, target: int) -> Any:
        apart = _split(_kept(values.read(atom), grouped, flags), grouped, count)
        return lax.collapse(jnp.moveaxis(apart, grouped, target), target, target + 2)

    image = joined(eqn.invars[0], batch if eqn.params["batch_group_count"] > 1 else features, features)
    return ir.bind(eqn, [image, joined(eqn.invars[1], made, summed)], feature_group_count=1, batch_group_count=1)[0]


def _scatter(eqn: ir.Eqn, axes: Sequence[int], values: ir.Values, flags: Any) -> Any:
    new, (table, indices, updates) = ir.Indexing.of(eqn).unbatched(axes[0]), eqn.invars
    zeros = lax.slice_in_dim(ir.full_like(table, 0), 0, 1, axis=axes[0])
    operands = [zeros, values.read(indices), _kept(values.read(updates), axes[2], flags)]
    changed = {"dimension_numbers": new.for_scatter(), "unique_indices": False, "indices_are_sorted": False}
    return ir.bind(eqn, operands, **changed)[0]
