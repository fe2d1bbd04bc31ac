"""Arrays of flags, however a program holds them: as booleans, as numbers, as a case of a select or as indices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.counting import one_hot
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.predicates import Range, Term
from jaxpasses.analysis.predicates.ranges import EQUAL
from jaxpasses.analysis.views import Step

# A router chooses up to this many experts for a token.
_MOST_CHOICES = 16
_HIGHEST_FILLING = -1e4


class Compared(NamedTuple):
    """The flags are set where the source equals a number, or where it does not."""

    number: int
    is_equal: bool


class Indexed(NamedTuple):
    """The source holds indices into an array of these sizes. `partners` are its axes for the leading ones."""

    sizes: tuple[int, ...]
    partners: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    """Flags that follow from one value. Its shape has no axis of size 1.

    Attributes:
        reading: How they follow from `source`.
        family: Equal for masks that exclude each other, such as the cases of one switch.
        most: How many flags a whole family can have set.
        is_chosen: Whether ids choose the flags, so that most are off even among a few neighbours.
        hot: The axis along which one flag is always set, if there is such an axis.
    """

    flag: Term
    shape: tuple[int, ...]
    source: ir.Var
    reading: Compared | Indexed
    family: Hashable
    most: int
    is_chosen: bool = False
    hot: int | None = None

    def __eq__(self, other: object) -> bool:
        """A term stands for its numbers however they are stretched, so the shapes must agree too."""
        return isinstance(other, Mask) and (self.flag, ir.shape(self.source)) == (other.flag, ir.shape(other.source))

    def __hash__(self) -> int:
        return hash(self.flag)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def most_joined(self) -> int:
        """How many flags may be joined by `any` and still be worth a look."""
        return _MOST_CHOICES if self.is_chosen else 1

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])


class Placed(NamedTuple):
    """A mask, and the axis of some value along which each of its own axes lies."""

    mask: Mask
    axes: Sequence[int]


def flags_in(atom: ir.Atom, graph: Graph, *, negated: bool = False) -> Placed | None:
    """The mask that an array of zeros and ones holds."""
    view = graph.view(atom, Step.SPREAD)
    source, negated = view.source, negated != view.negated
    if not isinstance(source, ir.Var) or not _is_plain(source) or None in view.axes:
        return None
    if (compared := _compared_with_a_number(source, negated, graph)) and (inner := equal_to(*compared, graph)):
        places: Sequence[Any] = view.places
        return Placed(inner.mask, [places[axis] for axis in inner.axes])
    term = graph.terms[source]
    mask = Mask(
        graph.terms.negate(term) if negated else term,
        view.shape,
        source,
        Compared(0, is_equal=negated),
        family=term.polarity()[0],
        most=ir.size(source),
    )
    return Placed(mask if negated else _with_what_ids_tell(mask, graph), view.axes)


def _compared_with_a_number(flags: ir.Var, negated: bool, graph: Graph) -> tuple[ir.Atom, int] | None:
    test = graph.producer(flags)
    if test is None or test.primitive.name != ("ne" if negated else "eq"):
        return None
    for ids, other in (test.invars, test.invars[::-1]):
        number = graph.constant(other)
        is_index = ir.has_dtype(ids, jnp.integer) and not graph.range(ids).is_flag
        if number is not None and is_index and ir.shape(ids) == ir.shape(flags):
            return ids, int(number)
    return None


def _with_what_ids_tell(mask: Mask, graph: Graph) -> Mask:
    if hot := one_hot(mask.source, graph):
        sizes = ir.shape(mask.source)
        axis = sum(size != 1 for size in sizes[: hot.axis])
        return dataclasses.replace(mask, most=mask.size // sizes[hot.axis], is_chosen=True, hot=axis)
    maker = graph.producer(mask.source)
    if maker and maker.primitive.name == "reduce_or" and (inner := flags_in(maker.invars[0], graph)):
        copies = ir.size(maker.invars[0]) // inner.mask.size
        if inner.mask.is_chosen and copies == 1:
            return dataclasses.replace(mask, family=inner.mask.family, most=inner.mask.most)
    return mask


def equal_to(ids: ir.Atom, number: int, graph: Graph) -> Placed | None:
    """Where some integers are `number`."""
    view, terms = graph.view(ids, Step.TRANSPOSE | Step.BROADCAST | Step.SQUEEZE), graph.terms
    if not isinstance(view.source, ir.Var) or not _is_plain(view.source) or None in view.axes:
        return None
    family = terms[view.source]
    flag = terms.compare(family, {EQUAL}, terms.constant(number))
    if flag.uniform:
        return None
    mask = Mask(
        flag, view.shape, view.source, Compared(number, is_equal=True), family, ir.size(view.source), is_chosen=True
    )
    return Placed(mask, view.axes)


def taking_case(select: ir.Eqn, case: int, graph: Graph) -> Placed | None:
    """Where a select takes one of its cases."""
    which, *cases = select.invars
    span = graph.range(which)
    if graph.terms[which].uniform or not span.within(0, len(cases) - 1):
        return None
    if span.is_flag:
        return flags_in(which, graph, negated=case == 0) if case < 2 else None
    return equal_to(which, case, graph)


def not_zero(weights: ir.Atom, graph: Graph) -> Placed | None:
    """Where some numbers are not zero."""
    view, terms = graph.view(weights, Step.TRANSPOSE | Step.BROADCAST | Step.SQUEEZE | Step.CAST), graph.terms
    if not isinstance(view.source, ir.Var) or not _is_plain(view.source) or None in view.axes:
        return None
    flag = terms.opaque((not_zero, terms[view.source]), Range.integers(0, 1), False)
    return Placed(
        Mask(flag, view.shape, view.source, Compared(0, is_equal=False), flag, ir.size(view.source)), view.axes
    )


def named_by(eqn: ir.Eqn, graph: Graph) -> Placed | None:
    """The positions of its operand that a gather or a scatter can touch, if there are few."""
    indexing, (operand, indices, *_) = ir.Indexing.of(eqn), eqn.invars
    if not isinstance(indices, ir.Var) or not _is_plain(indices) or not _is_plain(operand):
        return None
    slices, named = ir.slice_sizes(eqn), ir.count(ir.shape(indices)[:-1])
    partners, batched = zip(*sorted(zip(indexing.partners, indexing.batched))) if indexing.batched else ((), ())
    axes = [*batched, *indexing.indexed]
    sizes = tuple(ir.shape(operand)[axis] for axis in axes)
    if any(slices[axis] != 1 for axis in indexing.indexed) or 2 * named > math.prod(sizes):
        return None
    key = named_by, graph.terms[indices], ir.shape(indices), partners, sizes
    flag = graph.terms.opaque(key, Range.integers(0, 1), False)
    reading = Indexed(sizes, tuple(partners))
    mask = Mask(flag, tuple(size for size in sizes if size != 1), indices, reading, flag, named)
    return Placed(mask, [axis for axis, size in zip(axes, sizes) if size != 1])


def left_by_filling(scores: ir.Atom, graph: Graph) -> Placed | None:
    """Where the scores of a softmax were not filled with a number that makes their weight zero."""
    eqn = graph.producer(scores)
    if eqn and eqn.primitive.name == "sub":
        eqn = graph.producer(eqn.invars[0])
    if eqn is None or ir.shape(eqn.outvars[0]) != ir.shape(scores):
        return None

    def is_filling(atom: ir.Atom) -> bool:
        return graph.range(atom).high <= _HIGHEST_FILLING

    if eqn.primitive.name in ("scatter", "scatter-add"):
        # Under a derivative, a scatter first clears the places that it then adds to.
        clearing = graph.producer(eqn.invars[0])
        before = clearing.invars if clearing and clearing.primitive.name == "select_n" else eqn.invars[:1]
        return named_by(eqn, graph) if any(map(is_filling, before)) else None
    if eqn.primitive.name == "select_n" and len(eqn.invars) == 3:
        return next((taking_case(eqn, case, graph) for case in (0, 1) if is_filling(eqn.invars[2 - case])), None)
    return None


def _is_plain(atom: ir.Atom) -> bool:
    return ir.has_static_shape(atom) and ir.size(atom) > 0
