"""The equations that move positions along an axis, or that read a few neighbours of each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.spans import WHOLE, Part, Span
from jaxpasses.analysis.identities import identity
from jaxpasses.emit.resizing import resize
from jaxpasses.passes.parts import cuts
from jaxpasses.passes.parts.cuts import Cut, CutRule, Request
from jaxpasses.passes.parts.taking import Places, positions, where_inside


class Source(NamedTuple):
    """The positions of an operand that a span of its padded form holds, and the padding that is left."""

    span: Span
    low: int = 0
    high: int = 0
    dilation: int = 1


def _unpadded(span: Span, count: int, low: int, dilation: int = 1) -> Source | None:
    """None if the span holds only padding, or if it is a run-time one between dilated positions."""
    span = span.moved(count=count, start=span.start - low)
    if span.origin:
        return Source(span) if dilation == 1 else None
    if span.start % dilation == 0 and (span.step % dilation == 0 or span.size == 1):
        span, dilation = span.moved(start=span.start // dilation, step=max(span.step // dilation, 1)), 1
    if dilation == 1:
        before = max(-(span.start // span.step), 0)
        size = min((count - 1 - span.start) // span.step + 1, span.size) - before
        inside = span.moved(start=span.start + before * span.step, size=size)
        return Source(inside, before, span.size - before - size) if size > 0 else None
    end = span.start + span.extent - 1
    lowest, highest = max(-(-span.start // dilation), 0), min(end // dilation, count - 1)
    if span.step > 1 or lowest > highest:
        return None
    inside = Span(count, lowest, highest + 1 - lowest)
    return Source(inside, lowest * dilation - span.start, end - highest * dilation, dilation)


def _masked(value: Any, sources: dict[int, Source], places: Places, fill: Any) -> Any:
    for axis, source in sources.items():
        value = where_inside(source.span, places, axis, value, fill)
    return value


def _spans(sources: dict[int, Source]) -> dict[int, Span]:
    return {axis: source.span for axis, source in sources.items()}


def _pad(request: Request) -> Cut | None:
    eqn, made, sources = request.eqn, request.part, {}
    operand, fill = eqn.invars
    config = list(eqn.params["padding_config"])
    for axis, (low, high, interior) in enumerate(config):
        if (low, high, interior) != (0, 0, 0):
            span = request.plain_span(axis)
            if source := span and _unpadded(span, ir.shape(operand)[axis], low, interior + 1):
                sources[axis], config[axis] = source, (source.low, source.high, source.dilation - 1)
            else:
                made = made.having({axis: None})

    def build(places: Places, part: Any, fill: Any) -> list[Any]:
        return [lax.pad(_masked(part, sources, places, fill), fill, config)]

    return Cut([made], [(operand, made.having(_spans(sources))), (fill, WHOLE)], build) if made else None


def _concatenate(request: Request) -> Cut | None:
    eqn, axis = request.eqn, request.eqn.params["dimension"]
    span = request.plain_span(axis)
    if span is None:
        return cuts.along_labels(request)
    sources, offset = [], 0
    for atom in eqn.invars:
        count = ir.shape(atom)[axis]
        source = _unpadded(span, count, offset) if count else None
        if source and source.span.reach[0] < count and source.span.reach[1] >= 0:
            sources.append((atom, source.span))
        offset += count

    def build(places: Places, *parts: Any) -> list[Any]:
        if span.origin is None:
            return [lax.concatenate(parts, axis)]
        result = parts[0]
        for part, (_, own) in zip(parts[1:], sources[1:]):
            result = where_inside(own, places, axis, part, result)
        return [result]

    asks = [(atom, request.part.having({axis: own})) for atom, own in sources]
    return Cut([request.part], asks, build) if asks else None


def _stack(request: Request) -> Cut | None:
    eqn, axis = request.eqn, request.eqn.params["axis"]
    span = request.plain_span(axis)
    if span is None or span.origin:
        return cuts.along_labels(request)
    asked = Part.of({a - (a > axis): other for a, other in request.part.spans if a != axis})
    picked = eqn.invars[span.start : span.start + span.extent : span.step]
    return Cut([request.part], [(atom, asked) for atom in picked], lambda _, *parts: [jnp.stack(parts, axis)])


def _reverse(request: Request) -> Cut | None:
    axes = request.eqn.params["dimensions"]
    spans = request.part.by_axis
    mirrored = {
        axis: span.moved(start=span.count - span.start - span.extent, scale=-span.scale)
        for axis, span in spans.items()
        if axis in axes
    }
    asks = [(request.eqn.invars[0], request.part.having(mirrored))]
    return Cut([request.part], asks, lambda _, part: [lax.rev(part, axes)]) if spans else None


def _iota(request: Request) -> Cut | None:
    (result,), axis = request.eqn.outvars, request.eqn.params["dimension"]
    span = request.plain_span(axis)
    if span is None:
        return cuts.along_labels(request)
    shape = cuts.shape_of(result, request.part)

    def build(places: Places) -> list[Any]:
        return [lax.broadcast_in_dim(positions(span, places).astype(ir.dtype(result)), shape, [axis])]

    return Cut([request.part], [], build)


def _reshape(request: Request) -> Cut | None:
    eqn = request.eqn
    if eqn.params["dimensions"] is not None:
        return cuts.along_labels(request)
    made, asked = reshaped(request.part, ir.shape(eqn.outvars[0]), ir.shape(eqn.invars[0]))
    shape = cuts.shape_of(eqn.outvars[0], made)
    return Cut([made], [(eqn.invars[0], asked)], lambda _, part: [lax.reshape(part, shape)]) if made else None


def reshaped(part: Part, shape: Sequence[int], other: Sequence[int]) -> tuple[Part, Part]:
    """The spans of a part that can be had from an array of another shape, and where they lie in that."""
    kept: dict[int, Span] = {}
    moved: dict[int, Span] = {}
    for axis, span in sorted(part.spans, key=lambda item: item[1].size / item[1].count):
        found = _among(span, math.prod(shape[:axis]) * span.outer, other)
        if found and moved.keys().isdisjoint(found):
            kept[axis] = span
            moved |= found
    return Part.of(kept), Part.of(moved)


def _among(span: Span, before: int, shape: Sequence[int]) -> dict[int, Span] | None:
    """Find the axes of a span, given how many runs of its positions the whole array has."""
    edges = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    after = before * span.count
    for axis in range(len(shape)):
        if before % edges[axis] == 0 and edges[axis + 1] % after == 0:
            return {axis: span.moved(outer=before // edges[axis])}
    if before not in edges or after not in edges:
        return None
    # The span runs over several axes that were flattened.
    blocks = {axis: after // edges[axis + 1] for axis in range(edges.index(before), edges.index(after))}
    blocks = {axis: block for axis, block in blocks.items() if shape[axis] > 1}
    if span.origin and (span.start, span.size, span.scale, span.overhangs) == (0, 1, 1, False):
        digits = {axis: span.origin.digit(block, shape[axis]) for axis, block in blocks.items()}
        return {axis: Span(shape[axis], 0, 1, 1, digit, scale=1) for axis, digit in digits.items()}
    if span.origin or span.step > 1:
        return None
    spans: dict[int, Span] = {}
    start = span.start
    for axis, block in blocks.items():
        if start % block == 0 and span.size % block == 0:
            return {**spans, axis: Span(shape[axis], start // block, span.size // block)}
        if start % block + span.size > block:
            break
        spans[axis], start = Span(shape[axis], start // block, 1), start % block
    return None


class Sliding(NamedTuple):
    """How a convolution or a pooling slides along one axis."""

    width: int
    stride: int
    padding: tuple[int, int]
    dilation: int

    def narrowed(self, span: Span | None, count: int) -> tuple[Source, Sliding] | None:
        """What the windows at the positions of `span` read, and how to slide over that."""
        if span is None:
            return None
        size, stride = (span.extent - 1) * self.stride + self.width, span.step * self.stride
        read = span.moved(start=span.start * self.stride, size=size, step=1, scale=span.scale * self.stride)
        source = _unpadded(read, count, self.padding[0], self.dilation)
        return source and (source, Sliding(self.width, stride, (source.low, source.high), source.dilation))


def slidings(widths: Sequence[int], spacings: Sequence[int], *others: Sequence[Any]) -> list[Sliding]:
    return [Sliding((width - 1) * spacing + 1, *rest) for width, spacing, *rest in zip(widths, spacings, *others)]


def _slide(
    request: Request, steps: list[Sliding], axes: Sequence[tuple[int, int]]
) -> tuple[dict[int, Span], dict[int, Source]]:
    """The spans that are made and read along pairs of axes, of the result and the operand. It changes `steps`."""
    made, sources = {}, {}
    for i, (result_axis, axis) in enumerate(axes):
        span = request.plain_span(result_axis)
        if span and (found := steps[i].narrowed(span, ir.shape(request.eqn.invars[0])[axis])):
            made[result_axis], (sources[axis], steps[i]) = span, found
    return made, sources


def convolution_steps(eqn: ir.Eqn) -> list[Sliding]:
    params = eqn.params
    widths = [ir.shape(eqn.invars[1])[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    return slidings(widths, params["rhs_dilation"], params["window_strides"], params["padding"], params["lhs_dilation"])


def _convolution(request: Request) -> Cut | None:
    eqn, graph, steps = request.eqn, request.graph, convolution_steps(request.eqn)
    image, _, result = eqn.params["dimension_numbers"]
    spatial, sources = _slide(request, steps, list(zip(result[2:], image[2:])))
    if not spatial:
        return cuts.along_labels(request)
    spans = cuts.agreed_spans(request)
    (operand, asked), kernel = cuts.asks_by(spans, eqn, graph)
    _, strides, padding, dilations = zip(*steps)
    narrowed = eqn.replace(
        params={**eqn.params, "window_strides": strides, "padding": padding, "lhs_dilation": dilations}
    )

    def build(places: Places, part: Any, kernel: Any) -> list[Any]:
        operands = _masked(part, sources, places, jnp.zeros((), part.dtype)), kernel
        return resize(graph.axes, narrowed, operands, cuts.scales_of(spans))

    made = cuts.part_by(spans, graph.axes[eqn].results[0]).having(spatial)
    return Cut([made], [(operand, asked.having(_spans(sources))), kernel], build)


def _pooling(request: Request) -> Cut | None:
    eqn, params = request.eqn, request.eqn.params
    names = "window_dimensions", "window_dilation", "window_strides", "padding", "base_dilation"
    steps = slidings(*(params[name] for name in names))
    spans = cuts.agreed_spans(request)
    spatial, sources = _slide(
        request._replace(wanted=[request.part.having(dict.fromkeys(spans))]),
        steps,
        [(axis, axis) for axis in range(len(steps))],
    )
    if not spatial:
        return cuts.along_labels(request)
    _, strides, padding, dilations = zip(*steps)

    def build(places: Places, part: Any) -> list[Any]:
        masked = _masked(part, sources, places, jnp.asarray(identity(eqn.primitive.name, part.dtype), part.dtype))
        return ir.bind(eqn, [masked], window_strides=strides, padding=padding, base_dilation=dilations)

    return Cut([Part.of(spans | spatial)], [(eqn.invars[0], Part.of(spans | _spans(sources)))], build)


RULES: dict[str, CutRule] = {
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "stack": _stack,
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"], _pooling),
}
