"""Zero outside a part, as the cotangent of a slice is.

Linear work keeps such zeros. So it can run on the part alone, and a sum over the cut axis can leave out the rest.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.spans import WHOLE, Part, Span, hull
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.vanishing import vanishing_results
from jaxpasses.emit.moving import contract
from jaxpasses.passes.parts import cuts, origins, shifts, taking
from jaxpasses.passes.parts.cuts import Cut
from jaxpasses.passes.parts.readers import in_bounds
from jaxpasses.passes.parts.taking import Places
from jaxpasses.targets.prices.parts import LARGEST_SHARE

# For some values, the part outside which they are zero.
Supports = Mapping[ir.Var, Part]

SOURCES = frozenset({"concatenate", "dynamic_update_slice", "pad", "scatter-add"})


def is_source(eqn: ir.Eqn) -> bool:
    """A cotangent's zeros stand for values that the program left unread. Other padding masks out no NaN."""
    return eqn.primitive.name in SOURCES and ir.is_backward(eqn)


def find_supports(graph: Graph) -> dict[ir.Var, Part]:
    found: dict[ir.Var, Part] = {}
    for node, eqn in enumerate(graph.eqns):
        is_reached = not found.keys().isdisjoint(ir.variables(eqn.invars))
        if not (is_reached or is_source(eqn)) or not graph.order.pure[node] or not is_plain(eqn):
            continue
        parts = _kept(eqn, found, graph) if is_reached else [WHOLE] * len(eqn.outvars)
        if is_source(eqn) and not parts[0]:
            parts = [placed(eqn, graph)]
        for var, part in zip(eqn.outvars, parts):
            # Inside shard_map the zeros would have to be typed for it.
            if part.settled().share <= LARGEST_SHARE and ir.has_dtype(var, jnp.floating) and not ir.varying_axes(var):
                found[var] = part.settled()
    return found


def is_plain(eqn: ir.Eqn) -> bool:
    """Whether all its values are arrays that can be cut."""
    atoms = (*eqn.invars, *eqn.outvars)
    return all(ir.is_unsharded(atom) and ir.has_static_shape(atom) and ir.size(atom) for atom in atoms)


def placed(eqn: ir.Eqn, graph: Graph) -> Part:
    """Where an equation puts something among zeros."""
    name, (result,) = eqn.primitive.name, eqn.outvars
    counts = ir.shape(result)
    if name == "concatenate":
        axis, filled = eqn.params["dimension"], [i for i, atom in enumerate(eqn.invars) if graph.constant(atom) != 0]
        sizes = [ir.shape(atom)[axis] for atom in eqn.invars]
        if not filled:
            return WHOLE
        return Part.of({axis: Span(counts[axis], sum(sizes[: filled[0]]), sum(sizes[filled[0] : filled[-1] + 1]))})
    if graph.constant(eqn.invars[name == "pad"]) != 0:
        return WHOLE
    if name == "pad":
        pads = enumerate(zip(eqn.params["padding_config"], ir.shape(eqn.invars[0])))
        spans = {
            a: Span(counts[a], low, n, gap + 1).moved() for a, ((low, high, gap), n) in pads if min(low, high) >= 0
        }
        return Part.of(spans)
    if name == "dynamic_update_slice":
        return Part.of(origins.windows(result, eqn.invars[2:], ir.shape(eqn.invars[1]), graph))
    part = origins.indexed_part(eqn, graph) or WHOLE
    # Rows that are longer than one position could overlap in part.
    return WHOLE if any(span.dims and span.size > 1 for _, span in part.spans) else part


def _kept(eqn: ir.Eqn, supports: Supports, graph: Graph) -> list[Part]:
    name, own = eqn.primitive.name, _of(eqn.invars[0], supports)
    if name == "reshape" and eqn.params["dimensions"] is None:
        return [shifts.reshaped(own, ir.shape(eqn.invars[0]), ir.shape(eqn.outvars[0]))[1]]
    spans, vanishing = _vanishing_outside(eqn, supports, graph)
    parts = [cuts.part_by(spans, labels) if v else WHOLE for labels, v in zip(graph.axes[eqn].results, vanishing)]
    return [parts[0].having(_spread_by_convolution(eqn, own))] if name == "conv_general_dilated" else parts


def _of(atom: ir.Atom, supports: Supports) -> Part:
    return supports.get(atom, WHOLE) if isinstance(atom, ir.Var) else WHOLE


def _vanishing_outside(eqn: ir.Eqn, supports: Supports, graph: Graph) -> tuple[cuts.Spans, list[bool]]:
    """The fewest positions, by label, outside which some results get nothing, and which results those are."""
    labelled = []
    for atom, labels in zip(eqn.invars, graph.axes[eqn].operands):
        spans = {labels[axis]: span for axis, span in _of(atom, supports).spans}
        labelled.append(
            Part.of({n: span for n, span in spans.items() if n is not None and cuts.fits(span, n, eqn, graph)})
        )
    candidates = sorted(filter(None, labelled), key=lambda part: part.share)
    for part in filter(None, [*candidates, hull(candidates)] if candidates else []):
        is_zero = [own.within(part) is not None or graph.constant(x) == 0 for own, x in zip(labelled, eqn.invars)]
        if any(vanishing := vanishing_results(eqn, is_zero, graph)):
            return part.by_axis, vanishing
    return {}, [False] * len(eqn.outvars)


def _spread_by_convolution(eqn: ir.Eqn, image: Part) -> dict[int, Span]:
    """Along each spatial axis, the windows that meet a part of the image."""
    numbers, spread = eqn.params["dimension_numbers"], {}
    for step, axis, result_axis in zip(shifts.convolution_steps(eqn), numbers.lhs_spec[2:], numbers.out_spec[2:]):
        span, count = image.by_axis.get(axis), ir.shape(eqn.outvars[0])[result_axis]
        if span and span.count == ir.shape(eqn.invars[0])[axis]:
            low, high = (position * step.dilation + step.padding[0] for position in span.reach)
            lowest, highest = max(-((step.width - 1 - low) // step.stride), 0), min(high // step.stride, count - 1)
            if lowest <= highest:
                spread[result_axis] = Span(count, lowest, highest + 1 - lowest)
    return spread


def what_was_placed(eqn: ir.Eqn, part: Part, graph: Graph) -> Cut | None:
    """The part that a write among zeros fills, without the zeros."""
    name = eqn.primitive.name
    if name not in ("dynamic_update_slice", "scatter-add") or not part or placed(eqn, graph) != part:
        return None
    if name == "dynamic_update_slice":
        return Cut([part], [(eqn.invars[1], WHOLE)], lambda _, update: [update])
    indexing, (_, indices, updates) = ir.Indexing.of(eqn), eqn.invars
    along_indices = [axis for axis in range(len(ir.shape(updates))) if axis not in indexing.window]
    shape = cuts.shape_of(eqn.outvars[0], part)

    def build(places: Places, indices: Any, updates: Any) -> list[Any]:
        if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
            is_inside = lax.broadcast_in_dim(in_bounds(eqn, indices), updates.shape, along_indices)
            updates = jnp.where(is_inside, updates, 0)
        rows = updates.transpose([*along_indices, *indexing.window])
        rows = rows.sum([dim for dim in range(len(along_indices)) if dim not in part.rows])
        if not taking.has_distinct_rows(part):
            chosen = taking.representatives(part, places).ravel()
            rows = rows.reshape(len(chosen), -1)
            rows = jnp.zeros_like(rows).at[chosen].add(rows)[chosen]
        return [rows.reshape(*part.rows.values(), *shape)]

    return Cut([part], [(indices, WHOLE), (updates, WHOLE)], build, takes_rows=True)


def shorter_sum(eqn: ir.Eqn, supports: Supports, graph: Graph) -> Cut | None:
    """A product or a sum that leaves out the terms that are zero."""
    name = eqn.primitive.name
    if name == "conv_general_dilated":
        return _shorter_kernel(eqn, supports, graph)
    if name not in ("dot_general", "reduce_sum"):
        return None
    spans, signature = _vanishing_outside(eqn, supports, graph)[0], graph.axes[eqn]
    cut, made = Part.of(spans), cuts.part_by(spans, signature.results[0])
    # Rows of the result that name the same positions would each hold a share of the sum.
    if len(made.spans) == len(cut.spans) or not taking.has_distinct_rows(made):
        return None
    asks = cuts.asks_by(spans, eqn, graph)
    longest = max(range(len(asks)), key=lambda i: len(asks[i][1].spans))

    def build(places: Places, *parts: Any) -> list[Any]:
        # Whatever stands beside a zero is dropped, so repeated rows are zeroed in every operand that has them all.
        operands = [
            taking.without_repeats(x, cut, places) if own.rows == cut.rows else x for x, (_, own) in zip(parts, asks)
        ]
        labels = [[*(("row", dim) for dim in own.rows), *names] for (_, own), names in zip(asks, signature.operands)]
        result = [*(("row", dim) for dim in made.rows), *signature.results[0]]
        if name == "dot_general":
            return [contract(eqn, operands, labels, result)]
        return [lax.reduce_sum(operands[0], [axis for axis, label in enumerate(labels[0]) if label not in result])]

    if asks[longest][1].rows != cut.rows:
        return None
    return Cut([made], asks, build, takes_rows=True)


def _shorter_kernel(eqn: ir.Eqn, supports: Supports, graph: Graph) -> Cut | None:
    """In the gradient of a kernel, the cotangent takes the kernel's place."""
    params, (image, kernel) = eqn.params, eqn.invars
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    support, padding = _of(kernel, supports).fixed(), list(params["padding"])
    taps, read = {}, {}
    for i, step in enumerate(shifts.convolution_steps(eqn)):
        axis, span = image_axes[2 + i], support.by_axis.get(kernel_axes[2 + i])
        if span is None or span.step > 1 or span.count != ir.shape(kernel)[kernel_axes[2 + i]] or step.dilation > 1:
            continue
        spacing, windows = params["rhs_dilation"][i], ir.shape(eqn.outvars[0])[result_axes[2 + i]]
        shifted = (step.padding[0] - span.start * spacing, 0)
        narrow = step._replace(width=(span.size - 1) * spacing + 1, padding=shifted)
        if found := narrow.narrowed(Span(windows, 0, windows), ir.shape(image)[axis]):
            taps[kernel_axes[2 + i]], read[axis], padding[i] = span, found[0].span, found[1].padding
    # Its batch is the features that are summed.
    span = support.by_axis.get(kernel_axes[1])
    if span and params["feature_group_count"] == params["batch_group_count"] == 1:
        taps[kernel_axes[1]] = read[image_axes[1]] = span
    if not taps:
        return None
    asks = [(image, Part.of(read)), (kernel, Part.of(taps))]
    return Cut([WHOLE], asks, lambda _, *parts: ir.bind(eqn, parts, padding=tuple(padding)))
