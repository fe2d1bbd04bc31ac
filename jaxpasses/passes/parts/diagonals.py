"""A sum over a matrix that is zero off one diagonal reads that diagonal.

    where(eye, a, 0).sum()   ->   a[i, i].sum()            as in `jnp.trace`
    x @ diag(w)              ->   x * w

The diagonal is then a part like any other.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.axes import Signature
from jaxpasses.analysis.counting import count_of
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import OWN_TEST
from jaxpasses.analysis.masks.zeros import zero_where
from jaxpasses.analysis.views import Step
from jaxpasses.emit.moving import contract
from jaxpasses.emit.parts import spread
from jaxpasses.passes.parts.supports import is_plain
from jaxpasses.rewriting import Hazard, Offer, Proposal, Site
from jaxpasses.targets.prices import parts as prices


class Diagonal(NamedTuple):
    """`size` positions, which begin at `starts` along `axes`."""

    axes: tuple[int, int]
    starts: tuple[int, int]
    size: int
    is_multiplied: bool

    def flipped(self) -> Diagonal:
        return self._replace(axes=self.axes[::-1], starts=self.starts[::-1])

    def take(self, value: Any) -> Any:
        """The diagonal, as the first axis."""
        rows, columns = (start + lax.iota(jnp.int32, self.size) for start in self.starts)
        indexing = ir.Indexing(tuple(range(1, value.ndim - 1)), tuple(sorted(self.axes)), self.axes)
        sizes = [1 if axis in self.axes else size for axis, size in enumerate(value.shape)]
        indices = jnp.concatenate([rows[:, None], columns[:, None]], 1)
        return lax.gather(value, indices, indexing.for_gather(), sizes, mode="promise_in_bounds")


def read_diagonal(eqn: ir.Eqn, site: Site) -> Proposal:
    graph = site.graph
    if "eq" not in ir.nodes_by_primitive(graph.jaxpr.jaxpr):
        return None
    for side, atom in enumerate(eqn.invars):
        if (diagonal := _diagonal_of(atom, graph)) is None or not is_plain(eqn):
            continue
        signature, is_product = graph.axes[eqn], eqn.primitive.name == "dot_general"
        summed = [signature.operands[side][axis] not in signature.results[0] for axis in diagonal.axes]
        if not any(summed):
            continue
        diagonal = diagonal if summed[0] else diagonal.flipped()
        kept = signature.operands[side][diagonal.axes[1]]
        if is_product and kept in signature.operands[1 - side]:
            continue
        build = functools.partial(_scaling if is_product else _sum, eqn, signature, side, diagonal)
        hazards = Hazard.INDEXES | Hazard.BRANCHES if is_product else Hazard.INDEXES
        return Offer(
            build,
            eqn.invars,
            "a product with a diagonal matrix became a scaling" if is_product else "this sum reads only the diagonal",
            price=functools.partial(prices.on_diagonal, eqn, ir.shape(atom)[diagonal.axes[0]], graph),
            hazards=hazards | (Hazard.DROPS_NAN if diagonal.is_multiplied else Hazard.NONE),
        )
    return None


def _diagonal_of(atom: ir.Atom, graph: Graph) -> Diagonal | None:
    """The diagonal off which a value is zero."""
    if len(ir.shape(atom)) < 2 or not isinstance(atom, ir.Var):
        return None
    own = graph.view(atom, Step.SPREAD)
    masks = [] if own.negated or not graph.range(atom).is_flag else [(own.source, own.axes, False)]
    for zero in zero_where(atom, graph):
        flags = graph.view(zero.operand, Step.SPREAD).source
        if zero.along(atom) and zero.flag is graph.terms[flags]:
            masks.append((flags, zero.along(atom), zero.multiplied))
    for flags, along, is_multiplied in masks:
        test = graph.producer(flags)
        if test is None or test.primitive.name != "eq":
            continue
        left, right = (count_of(operand, graph) for operand in test.invars)
        place = dict(zip((axis for axis, size in enumerate(ir.shape(flags)) if size != 1), along))
        if left and right and left.axis != right.axis and {left.axis, right.axis} <= place.keys():
            axes, shift = (place[left.axis], place[right.axis]), left.offset - right.offset
            starts = max(-shift, 0), max(shift, 0)
            size = min(ir.shape(atom)[axis] - start for axis, start in zip(axes, starts))
            return Diagonal(axes, starts, size, is_multiplied) if size > 0 else None
    return None


def _sum(eqn: ir.Eqn, signature: Signature, side: int, diagonal: Diagonal, operand: Any) -> Any:
    labels, (result,) = _labels(signature, side, diagonal), signature.results
    total = lax.reduce_sum(diagonal.take(operand), [axis for axis, label in enumerate(labels) if label not in result])
    left = [label for label in labels if label in result]
    return _padded(lax.transpose(total, [left.index(label) for label in result]), eqn, result, labels[0], diagonal)


def _scaling(eqn: ir.Eqn, signature: Signature, side: int, diagonal: Diagonal, *arrays: Any) -> Any:
    operands, labels = list(arrays), [list(names) for names in signature.operands]
    axis, start = labels[1 - side].index(labels[side][diagonal.axes[0]]), diagonal.starts[0]
    operands[side], labels[side] = diagonal.take(arrays[side]), _labels(signature, side, diagonal)
    operands[1 - side] = lax.slice_in_dim(arrays[1 - side], start, start + diagonal.size, axis=axis)
    labels[1 - side][axis] = kept = labels[side][0]
    result = _padded(contract(eqn, operands, labels, signature.results[0]), eqn, signature.results[0], kept, diagonal)
    if not ir.has_dtype(eqn.outvars[0], jnp.inexact):
        return result
    with OWN_TEST.scope():
        is_finite = jnp.isfinite(arrays[1 - side].sum())
    with_nans = functools.partial(_with_nans_of_zeros, result, eqn, signature, side, diagonal, arrays[1 - side])
    return lax.cond(is_finite, lambda: result, with_nans)


def _with_nans_of_zeros(
    result: Any, eqn: ir.Eqn, signature: Signature, side: int, diagonal: Diagonal, other: Any
) -> Any:
    """The zeros off a diagonal mask nothing out, so an element that is not finite makes NaN of all that it met."""
    (result_labels,), labels = signature.results, signature.operands[1 - side]
    summed, kept = (signature.operands[side][axis] for axis in diagonal.axes)
    axis, (start, low) = labels.index(summed), diagonal.starts
    length, position = other.shape[axis], lax.broadcasted_iota(jnp.int32, other.shape, axis)
    with OWN_TEST.scope():
        is_finite = jnp.isfinite(other)
    first = jnp.where(is_finite, length, position).min(axis, keepdims=True)
    last = jnp.where(is_finite, -1, position).max(axis, keepdims=True)
    # Each position of the result meets one element on the diagonal, and all others beside a zero.
    own = lax.iota(jnp.int32, ir.shape(eqn.invars[side])[diagonal.axes[1]]) + (start - low)
    own = lax.expand_dims(own, [i for i in range(other.ndim) if i != axis])
    is_beside_a_zero = (last >= 0) & ((first != own) | (last != own))
    names = [kept if label == summed else label for label in labels]
    is_spoilt = is_beside_a_zero.any([i for i, name in enumerate(names) if name not in result_labels])
    places = [result_labels.index(name) for name in names if name in result_labels]
    return jnp.where(spread(is_spoilt, result.shape, places), jnp.full_like(result, jnp.nan), result)


def _labels(signature: Signature, side: int, diagonal: Diagonal) -> list[Any]:
    """The labels of a taken diagonal. It has that of its second axis."""
    labels = signature.operands[side]
    return [labels[diagonal.axes[1]], *(label for axis, label in enumerate(labels) if axis not in diagonal.axes)]


def _padded(value: Any, eqn: ir.Eqn, labels: Any, kept: Any, diagonal: Diagonal) -> Any:
    """A diagonal with an offset misses some positions of the result."""
    low, sizes = diagonal.starts[1], ir.shape(eqn.outvars[0])
    pads = [(low, size - low - diagonal.size) if label == kept else (0, 0) for label, size in zip(labels, sizes)]
    return jnp.pad(value, pads) if value.shape != sizes else value
