"""The part of its operand that a dynamic slice or a gather reads, or that the matching write changes."""

from __future__ import annotations

from collections.abc import Sequence

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.counting import count_of
from jaxpasses.analysis.demand.spans import Origin, Part, Span
from jaxpasses.analysis.folding import folded
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.views import Step

_MODES = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


def windows(whole: ir.Atom, starts: Sequence[ir.Atom], sizes: Sequence[int], graph: Graph) -> dict[int, Span]:
    spans = {}
    for axis, (count, start, size) in enumerate(zip(ir.shape(whole), starts, sizes)):
        low, high = _clamped(graph.range(start).low, graph.range(start).high, count - size)
        spans[axis] = _span(count, size, Origin(start, None, low, high))  # type: ignore[arg-type]
    return spans


def indexed_part(eqn: ir.Eqn, graph: Graph, *, folds: bool = False) -> Part | None:
    """For a gather or a scatter. With `folds`, constant indices are computed to find their bounds."""
    whole, indices = eqn.invars[:2]
    if not isinstance(indices, ir.Var) or eqn.params["mode"] not in _MODES or not ir.size(indices):
        return None
    indexing, counts, sizes = ir.Indexing.of(eqn), ir.shape(whole), ir.slice_sizes(eqn)
    spans = {axis: Span(count, 0, size) for axis, (count, size) in enumerate(zip(counts, sizes))}
    for axis, dim in zip(indexing.batched, indexing.partners):
        spans[axis] = _span(counts[axis], 1, Origin(indices, None, 0, counts[axis] - 1, (dim,), counts_from=0))
    known = folded(indices, graph) if folds else None
    for column, axis in enumerate(indexing.indexed):
        source = _column(indices, column, graph)
        low, high = graph.range(source).low, graph.range(source).high
        if known is not None:  # XLA may round its way to a neighbouring index.
            low, high = int(known[..., column].min()) - 1, int(known[..., column].max()) + 1
        limit = counts[axis] - sizes[axis]
        spans[axis] = _span(counts[axis], sizes[axis], _origin(indices, column, source, (low, high), limit, graph))
    return Part.of(spans)


def _origin(
    indices: ir.Var, column: int, source: ir.Atom, bounds: tuple[float, float], limit: int, graph: Graph
) -> Origin:
    *rows, _ = ir.shape(indices)
    count = count_of(source, graph)
    if count and count.axis < len(rows) and 0 <= count.offset <= limit + 1 - rows[count.axis]:
        return Origin(indices, column, count.offset, count.offset + rows[count.axis] - 1, (count.axis,), count.offset)
    varying = graph.view(source, Step.TRANSPOSE | Step.BROADCAST | Step.SQUEEZE).axes
    dims = tuple(dim for dim in range(len(rows)) if dim in varying)
    return Origin(indices, column, *_clamped(*bounds, limit), dims)


def _span(count: int, size: int, origin: Origin) -> Span:
    return Span(count, origin.low, size) if origin.low == origin.high else Span(count, 0, size, 1, origin, scale=1)


def _clamped(low: float, high: float, limit: int) -> tuple[int, int]:
    return int(min(max(low, 0), limit)), int(min(max(high, 0), limit))


def _column(indices: ir.Var, column: int, graph: Graph) -> ir.Atom:
    """The value that gives one column, or all the indices if they are not joined from columns."""
    eqn = graph.producer(indices)
    if eqn is None or eqn.primitive.name != "concatenate" or len(eqn.invars) != ir.shape(indices)[-1]:
        return indices
    return eqn.invars[column] if all(ir.shape(atom)[-1] == 1 for atom in eqn.invars) else indices
