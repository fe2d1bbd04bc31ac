"""A blend with a one-hot mask changes one row for each id. A part of `IndexOneHots`.

cache * (1 - hot) + new * hot         ->   cache.at[ids].set(new)
where(positions == ids, new, cache)   ->   the same
cache + new * hot                     ->   cache.at[ids].add(new)
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks import finding
from jaxpasses.analysis.masks.zeros import zero_where
from jaxpasses.emit import restricted
from jaxpasses.passes.zeros.hot_rows import HotRows
from jaxpasses.rewriting import Hazard, Offer, Proposal, Site
from jaxpasses.rewriting.wording import plural
from jaxpasses.targets.prices import one_hots


class _Blend(NamedTuple):
    """`old`, with the hot rows of `new` in the place of its own or added to them."""

    old: ir.Atom
    new: ir.Atom
    hot: HotRows
    adds: bool = False


def write_blend(eqn: ir.Eqn, site: Site) -> Proposal:
    graph, (result,) = site.graph, eqn.outvars
    if "eq" not in ir.nodes_by_primitive(graph.jaxpr.jaxpr) or not ir.has_dtype(result, jnp.number, jnp.bool_):
        return None
    blend = _selected(eqn, graph) if eqn.primitive.name == "select_n" else _added(eqn, graph)
    if blend is None or not isinstance(blend.old, ir.Var) or not isinstance(blend.new, ir.Var):
        return None
    if not all(ir.is_unsharded(x) and ir.has_static_shape(x) and ir.shape(x) == ir.shape(result) for x in blend[:2]):
        return None
    old, hot = blend.old, blend.hot
    part = hot.part_of(blend.new, graph)

    def build(values: ir.Values) -> Any:
        rows, is_real = hot.indices(values)
        return rows.put_real(values[old], hot.axes, restricted.on_rows(part, values, rows)[0], is_real, adds=blend.adds)

    drops_nan = eqn.primitive.name != "select_n" and ir.has_dtype(result, jnp.inexact)
    return Offer.replaying(
        build,
        [old, hot.found.ids, *part.inputs()],
        f"this blend of {ir.size(result)} elements became a write of {plural(ir.size(result) // hot.width, 'element')}",
        price=functools.partial(one_hots.writing, old, result, hot.axes, hot.count, graph),
        hazards=Hazard.INDEXES | (Hazard.DROPS_NAN if drops_nan else Hazard.NONE),
    )


def _selected(select: ir.Eqn, graph: Graph) -> _Blend | None:
    if len(select.invars) != 3 or not ir.shape(select.invars[0]):
        return None
    for case in (1, 0):
        if (placed := finding.taking_case(select, case, graph)) and (hot := HotRows.of(*placed, graph)):
            return _Blend(select.invars[2 - case], select.invars[1 + case], hot)
    return None


def _added(total: ir.Eqn, graph: Graph) -> _Blend | None:
    for kept, new in (total.invars, total.invars[::-1]):
        if hot := HotRows.masking(new, zero_where(new, graph), graph):
            old = _cleared(kept, hot, graph)
            return _Blend(kept, new, hot, adds=True) if old is None else _Blend(old, new, hot)
    return None


def _cleared(atom: ir.Atom, hot: HotRows, graph: Graph) -> ir.Atom | None:
    """What `atom` is before its hot rows are set to zero, if they are."""
    eqn = graph.producer(atom)
    if eqn and eqn.primitive.name == "mul":
        for old, flags in (eqn.invars, eqn.invars[::-1]):
            is_flags = isinstance(flags, ir.Var) and graph.range(flags).is_flag and not graph.terms[flags].uniform
            if is_flags and finding.flags_in(flags, graph, negated=True) == (hot.mask, hot.axes):
                return old
    blend = _selected(eqn, graph) if eqn and eqn.primitive.name == "select_n" else None
    if blend and (blend.hot.mask, blend.hot.axes) == (hot.mask, hot.axes) and graph.constant(blend.new) == 0:
        return blend.old
    return None
