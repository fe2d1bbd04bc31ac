"""The equations that read only a part of an operand."""

from __future__ import annotations

import itertools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.spans import WHOLE, Part, Span
from jaxpasses.analysis.marks import IN_RANGE
from jaxpasses.passes.parts import origins
from jaxpasses.passes.parts.cuts import Cut, CutRule, Request, along_labels
from jaxpasses.passes.parts.taking import Places


def _slice(request: Request) -> Cut:
    eqn = request.eqn
    steps = eqn.params["strides"] or itertools.repeat(1)
    windows = zip(ir.shape(eqn.invars[0]), eqn.params["start_indices"], ir.shape(eqn.outvars[0]), steps)
    return _through(request, {axis: Span(*window).moved() for axis, window in enumerate(windows)})


def _dynamic_slice(request: Request) -> Cut:
    whole, *starts = request.eqn.invars
    return _through(request, origins.windows(whole, starts, request.eqn.params["slice_sizes"], request.graph))


def _split(request: Request) -> Cut:
    eqn, axis, result = request.eqn, request.eqn.params["axis"], _only_wanted(request)
    sizes = [int(size) for size in eqn.params["sizes"]]
    return _through(request, {axis: Span(sum(sizes), sum(sizes[:result]), sizes[result])}, result)


def _unstack(request: Request) -> Cut:
    eqn, axis, result = request.eqn, request.eqn.params["axis"], _only_wanted(request)
    spans = {a + (a >= axis): span for a, span in (request.wanted[result] or WHOLE).spans}
    asked = Part.of({**spans, axis: Span(len(eqn.outvars), result, 1)})
    return Cut(request.wanted, [(eqn.invars[0], asked)], lambda _, x: [lax.squeeze(x, [axis])])


def _only_wanted(request: Request) -> int:
    (result,) = (i for i, part in enumerate(request.wanted) if part is not None)
    return result


def _through(request: Request, windows: dict[int, Span], result: int = 0) -> Cut:
    """A part of a window is a part of the operand."""
    made = dict((request.wanted[result] or WHOLE).by_axis)
    asked = dict(made)
    for axis, window in Part.of(windows).spans:
        span = request.plain_span(axis, result)
        if span is None or (span.origin and window.origin):
            made.pop(axis, None)
            asked[axis] = window
            continue
        origin, scale = (span.origin, span.scale * window.step) if span.origin else (window.origin, window.scale)
        start, step = window.start + window.step * span.start, window.step * span.step
        asked[axis] = window.moved(start=start, size=span.size, step=step, origin=origin, scale=scale)
    parts = [Part.of(made) if i == result else None for i in range(len(request.wanted))]
    return Cut(parts, [(request.eqn.invars[0], Part.of(asked))], lambda _, part: [part])


def _gather(request: Request) -> Cut | None:
    eqn, graph = request.eqn, request.graph
    if fewer := along_labels(request):
        return fewer
    whole, indices = eqn.invars
    maker = graph.producer(whole)
    part = origins.indexed_part(eqn, graph, folds=maker is not None and maker.primitive.name == "sort")
    if not part:
        return None
    indexing, shape = ir.Indexing.of(eqn), ir.shape(eqn.outvars[0])
    along_indices = [axis for axis in range(len(shape)) if axis not in indexing.window]
    places = [*(along_indices[dim] for dim in part.rows), *indexing.window]
    lost = [len(part.rows) + axis for axis in (*indexing.dropped, *indexing.batched)]

    def build(_: Places, rows: Any, indices: Any) -> list[Any]:
        order = sorted(range(len(places)), key=places.__getitem__)
        result = lax.broadcast_in_dim(lax.transpose(lax.squeeze(rows, lost), order), shape, sorted(places))
        if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return [result]
        is_inside = lax.broadcast_in_dim(in_bounds(eqn, indices), shape, along_indices)
        return [lax.select(is_inside, result, lax.full_like(result, eqn.params["fill_value"]))]

    return Cut([WHOLE], [(whole, part), (indices, WHOLE)], build, takes_rows=True)


@IN_RANGE.scope()
def in_bounds(eqn: ir.Eqn, indices: Any) -> Any:
    """For each slice of a gather or a scatter, whether it lies inside the operand."""
    counts, sizes, most = ir.shape(eqn.invars[0]), ir.slice_sizes(eqn), jnp.iinfo(indices.dtype).max
    limits = [min(counts[axis] - sizes[axis], most) for axis in ir.Indexing.of(eqn).indexed]
    return ((indices >= 0) & (indices <= jnp.asarray(limits, indices.dtype))).all(-1)


RULES: dict[str, CutRule] = {
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
}
# These give each result by itself.
SEPARATE = frozenset({"split", "unstack"})
