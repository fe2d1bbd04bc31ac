"""How one equation gives a part of its results, and the rule for the axes along which positions stay apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.axes import Labels
from jaxpasses.analysis.demand.spans import WHOLE, Origin, Part, Span
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit.resizing import resize
from jaxpasses.passes.parts.taking import Places
from jaxpasses.targets import Target

# A part of each result. None for a result that nothing reads.
Wanted = Sequence[Part | None]
# By label, the positions on which an equation runs.
Spans = Mapping[int, Span]


@dataclasses.dataclass(frozen=True)
class Cut:
    """Code that gives parts of an equation's results from parts of its operands.

    Attributes:
        made: They hold the wanted parts, and may be larger.
        build: Takes the places and the parts asked for. It gives the parts that are made, for one row.
        takes_rows: Whether `build` gets and gives all rows at once instead.
        saving: The seconds that it saves, if they do not follow from the share that is made.
        remark: What it does, if that is more than running on a part.
    """

    made: Wanted
    asks: Sequence[tuple[ir.Atom, Part]]
    build: Callable[..., Sequence[Any]]
    takes_rows: bool = False
    saving: Callable[[Target], float] | None = None
    remark: str = ""

    @property
    def parts(self) -> list[Part]:
        return [part for part in self.made if part is not None]

    @property
    def needs(self) -> list[tuple[ir.Atom, Part]]:
        return [*self.asks, *((origin.indices, WHOLE) for origin in self.origins)]

    @property
    def origins(self) -> list[Origin]:
        return [origin for part in (*self.parts, *(part for _, part in self.asks)) for origin in part.origins]


class Request(NamedTuple):
    eqn: ir.Eqn
    wanted: Wanted
    graph: Graph
    target: Target

    @property
    def part(self) -> Part:
        """For an equation with one result."""
        return self.wanted[0] or WHOLE

    def plain_span(self, axis: int, result: int = 0) -> Span | None:
        """What is wanted along one axis, unless a reshape has grouped its elements."""
        span = (self.wanted[result] or WHOLE).by_axis.get(axis)
        return span if span and span.count == ir.shape(self.eqn.outvars[result])[axis] else None


CutRule = Callable[[Request], Cut | None]


def along_labels(request: Request) -> Cut | None:
    """Position `i` of the results needs only position `i` of the operands."""
    eqn, graph = request.eqn, request.graph
    spans = agreed_spans(request)
    if not spans:
        return None
    signature = graph.axes[eqn]

    def build(_: Places, *operands: Any) -> list[Any]:
        results = resize(graph.axes, eqn, operands, scales_of(spans))
        return [result for result, part in zip(results, request.wanted) if part is not None]

    made = [None if part is None else part_by(spans, labels) for part, labels in zip(request.wanted, signature.results)]
    return Cut(made, asks_by(spans, eqn, graph), build)


def agreed_spans(request: Request) -> dict[int, Span]:
    """For each label, the span that holds what all results want along it."""
    eqn, signature = request.eqn, request.graph.axes[request.eqn]
    found: dict[int, Span | None] = {}
    for part, labels in zip(request.wanted, signature.results):
        for axis, label in enumerate(labels):
            if part is not None and label is not None:
                span, earlier = part.by_axis.get(axis), found.get(label)
                found[label] = span if label not in found else earlier and span and earlier.hull(span)
    spans = Part.of({label: span for label, span in found.items() if span and fits(span, label, eqn, request.graph)})
    if len({origin.indices for origin in spans.origins if origin.dims}) > 1:
        spans = spans.without_rows()
    return dict(spans.by_axis)


def fits(span: Span, label: int, eqn: ir.Eqn, graph: Graph) -> bool:
    signature = graph.axes[eqn]
    # A loop might never end on what lies beyond the ends.
    return signature.blocks[label] % (span.outer * span.count) == 0 and not (signature.inner and span.overhangs)


def part_by(spans: Spans, labels: Labels) -> Part:
    return Part.of({axis: spans.get(label) for axis, label in enumerate(labels) if label is not None})


def asks_by(spans: Spans, eqn: ir.Eqn, graph: Graph) -> list[tuple[ir.Atom, Part]]:
    return [(atom, part_by(spans, labels)) for atom, labels in zip(eqn.invars, graph.axes[eqn].operands)]


def scales_of(spans: Spans) -> dict[int, Fraction]:
    return {label: Fraction(span.size, span.count) for label, span in spans.items()}


def shape_of(atom: ir.Atom, part: Part) -> list[int]:
    """The shape of one row of a part."""
    sizes = list(ir.shape(atom))
    for axis, span in part.spans:
        sizes[axis] = sizes[axis] * span.size // span.count
    return sizes


@dataclasses.dataclass
class PartsPlan:
    """What runs on parts in one body.

    Attributes:
        cuts: By node, the code for each of its parts. A node with none no longer runs.
        stops: The nodes that give more than is wanted of them, since they mix positions.
        sparse: The nodes whose results are made only where they are not zero.
    """

    graph: Graph
    cuts: dict[int, list[Cut]] = dataclasses.field(default_factory=dict)
    stops: dict[int, Request] = dataclasses.field(default_factory=dict)
    sparse: set[int] = dataclasses.field(default_factory=set)
