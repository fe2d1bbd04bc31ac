"""Undo what `vmap` does to the operands of a cond: it copies them per lane, and guards each copy.

    dot(x[b, i], select(p, stop_gradient(v := broadcast(w)), v)[b, i, j])   ->   dot(x[b, i], w[i, j])

A guard only steers derivatives, so it goes once none can follow. An operand that is the same in every
lane is read once by products, convolutions and gathers, also inside loops, and work on it alone is done once.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.axes import AxisTable, Signature
from jaxpasses.analysis.choices import is_guard
from jaxpasses.analysis.copies import Copies, has_plain_arrays
from jaxpasses.analysis.demand.restriction import restrict
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.emit import restricted
from jaxpasses.emit.moving import contract
from jaxpasses.emit.parts import Window
from jaxpasses.emit.resizing import resize
from jaxpasses.passes.lanes.grouped_heads import unmerge_repeats
from jaxpasses.passes.lanes.shared_in_loops import SharedAxes, share_in_bodies
from jaxpasses.passes.lanes.summed_lanes import sum_within_products
from jaxpasses.rewriting import Note, Offer, Pass, Rule, Site
from jaxpasses.targets import Target
from jaxpasses.targets.prices import lanes

_NESTING = ir.LOOPS | {"cond", "remat2"}


@dataclasses.dataclass(frozen=True)
class ShareOperands(Pass):
    """Remove the `stop_gradient` guards and the per-lane copies that `vmap` adds to a cond's operands."""

    def _rules(self, target: Target) -> Sequence[Rule]:
        # What is done once is broadcast, and may be shared in its turn.
        share = Rule(lanes.WORTH_DOING_ONCE | _NESTING | {"gather"}, _share, repeats=True, avoids=[ATTENTION_WINDOW])
        sum_within = Rule.for_each({"reduce_sum"}, sum_within_products, repeats=True)
        return [Rule({"stop_gradient"}, _remove_guards), share, sum_within]


@dataclasses.dataclass(frozen=True)
class _Sharing:
    """How an equation runs with one copy in the place of `count`. `apply` takes all its operands."""

    axes: SharedAxes
    count: int
    apply: Callable[[list[Any]], Sequence[Any]]


def _remove_guards(site: Site) -> Iterator[Offer]:
    graph = site.graph
    for eqn in graph.eqns:
        if is_guard(eqn, graph) and not (graph.differentiable and ir.has_dtype(eqn.outvars[0], jnp.inexact)):
            yield Offer(ir.identity(eqn.invars[-1]), eqn.invars[-1:], at=eqn)


def _share(site: Site) -> Iterator[Offer | None]:
    graph, copies = site.graph, Copies(site.graph)
    for eqn in site.matches:
        name, is_copied = eqn.primitive.name, copies.reach(eqn)
        is_batched_product = name == "dot_general" and eqn.params["dimension_numbers"][1][0]
        if not (is_copied or is_batched_product) or not has_plain_arrays(eqn):
            continue
        if name in _NESTING:
            if found := share_in_bodies(eqn, copies, site):
                apply = functools.partial(ir.bind_with_bodies, eqn, jaxprs=found.bodies)
                yield _with_one_copy(eqn, _Sharing(found.axes, found.count, apply), found.notes, copies, graph)
        elif is_copied and (sharing := _in_convolution(eqn, copies) or _along_a_label(eqn, copies, site)):
            note = Note(eqn, f"{name} reads one operand in the place of {sharing.count} copies of it")
            yield _with_one_copy(eqn, sharing, [note], copies, graph)
        elif is_batched_product:
            yield unmerge_repeats(eqn, copies, graph)


def _with_one_copy(eqn: ir.Eqn, sharing: _Sharing, notes: Sequence[Note], copies: Copies, graph: Graph) -> Offer:
    def makes_copies(node: int, is_private: bool) -> bool:
        return any(copies[var] for var in graph.eqns[node].outvars)

    wanted = [(eqn.invars[position], (axis,)) for position, axis in sharing.axes.items()]
    work = restrict(graph, wanted, [sharing.count], may_repeat=makes_copies)

    def build(values: ir.Values) -> Sequence[Any]:
        single = dict(zip(sharing.axes, restricted.on_window(work, values, Window(0, 1))))
        with ir.located_at(eqn):
            return sharing.apply([single[i] if i in single else values.read(x) for i, x in enumerate(eqn.invars)])

    return Offer.replaying(build, [*work.inputs(), *eqn.invars], at=eqn, notes=notes)


def _along_a_label(eqn: ir.Eqn, copies: Copies, site: Site) -> _Sharing | None:
    name, signature = eqn.primitive.name, site.graph.axes[eqn]
    for label in dict.fromkeys(label for labels in signature.results for label in labels if label is not None):
        operands, count = copies.along(eqn, label), signature.blocks[label]
        copied = {i: axis for i, axis, number in operands if 1 < number == ir.shape(eqn.invars[i])[axis]}
        if not copied or any(ir.shape(eqn.invars[i])[axis] != count for i, axis in copied.items()):
            continue
        if len(copied) == len(operands) and lanes.is_worth_doing_once(eqn, site.graph, site.target):
            return _Sharing(copied, count, functools.partial(_once, eqn, site.graph.axes, label, count))
        if len(operands) == 2 and name == "dot_general":
            side = max(copied)
            return _Sharing({side: copied[side]}, count, functools.partial(_dot, eqn, signature, side, copied[side]))
        if len(operands) == 2 and name == "gather" and 0 in copied:
            return _Sharing({0: copied[0]}, count, functools.partial(_gather, eqn, copied[0]))
    return None


def _once(eqn: ir.Eqn, table: AxisTable, label: int, count: int, operands: list[Any]) -> list[Any]:
    results = resize(table, eqn, operands, {label: Fraction(1, count)})
    return [jnp.broadcast_to(result, ir.shape(var)) for result, var in zip(results, eqn.outvars)]


def _dot(eqn: ir.Eqn, signature: Signature, side: int, axis: int, operands: list[Any]) -> list[Any]:
    labels = list(signature.operands)
    labels[side] = labels[side][:axis] + labels[side][axis + 1 :]
    operands[side] = lax.squeeze(operands[side], [axis])
    return [contract(eqn, operands, labels, signature.results[0])]


def _gather(eqn: ir.Eqn, axis: int, operands: list[Any]) -> list[Any]:
    new = ir.Indexing.of(eqn).unbatched(axis)
    return ir.bind(eqn, operands, dimension_numbers=new.for_gather(), unique_indices=False, indices_are_sorted=False)


def _in_convolution(eqn: ir.Eqn, copies: Copies) -> _Sharing | None:
    """`vmap` makes each lane, with its copy of the kernel, a group of features."""
    if eqn.primitive.name != "conv_general_dilated" or eqn.params["batch_group_count"] != 1:
        return None
    numbers, groups = eqn.params["dimension_numbers"], eqn.params["feature_group_count"]
    in_features, kernel_features, out_features = numbers.lhs_spec[1], numbers.rhs_spec[0], numbers.out_spec[1]
    count = math.gcd(groups, copies[eqn.invars[1]].get(kernel_features, 1))
    if count == 1:
        return None

    def apply(operands: list[Any]) -> list[Any]:
        image, kernel = operands

        def convolve(lane: Any) -> Any:
            return ir.bind(eqn, [lane, kernel], feature_group_count=groups // count)[0]

        images = image.reshape(*image.shape[:in_features], count, -1, *image.shape[in_features + 1 :])
        return [jax.vmap(convolve, in_features, out_features)(images).reshape(ir.shape(eqn.outvars[0]))]

    return _Sharing({1: kernel_features}, count, apply)
