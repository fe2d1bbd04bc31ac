"""How a mask lies in a value, and how that changes from an equation's operands to its results or back."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.finding import Mask, Placed


class Tie(NamedTuple):
    """`size` positions of an axis, from `start` on, follow flags that lie `stride` apart in the flattened mask."""

    stride: int
    size: int
    start: int = 0


# For each axis of a value.
Ties = tuple[Tie | None, ...]


@dataclasses.dataclass(frozen=True)
class Masking:
    """Says which elements of a value are flagged. Of the flags that no tie tells apart, any one is enough.

    Attributes:
        picks: Axes of the mask that are held at one position, their `start`. One expert's column of the gates is so.
        exceptions: Small values, each with its ties. Wherever one is not zero, its flags count as set.
        beside: Factors that the flagged elements share with the others. The zeros hold only if these are finite.
    """

    mask: Mask
    ties: Ties
    picks: frozenset[Tie] = frozenset()
    exceptions: tuple[tuple[ir.Var, Ties], ...] = ()
    beside: tuple[ir.Var, ...] = ()

    @staticmethod
    def of(placed: Placed | None, like: ir.Atom) -> Masking | None:
        if placed is None:
            return None
        mask = placed.mask
        ties = {axis: Tie(mask.stride(own), mask.shape[own]) for own, axis in enumerate(placed.axes)}
        return Masking(mask, tuple(ties.get(axis) for axis in range(len(ir.shape(like)))))

    @property
    def positions(self) -> int:
        return positions(self.ties)

    def tied(self, ties: Iterable[Tie | None], picks: Iterable[Tie] = ()) -> Masking | None:
        """The same flags with other ties. None if so many are then joined that one of them is surely set."""
        ties, picks = tuple(ties), self.picks.union(picks)
        if ties == self.ties and picks == self.picks:
            return self
        return Masking(self.mask, ties, picks, self.exceptions, self.beside)._if_sparse()

    def joined(self, other: Masking) -> Masking | None:
        """Flags at least what either does."""
        if other == self:
            return self
        ties = tuple(a if a == b else None for a, b in zip(self.ties, other.ties))
        exceptions = tuple(dict.fromkeys([*self.exceptions, *other.exceptions]))
        return (
            Masking(self.mask, ties, self.picks & other.picks, exceptions, self.beside).times(other.beside)._if_sparse()
        )

    def times(self, factors: Iterable[ir.Var]) -> Masking:
        return dataclasses.replace(self, beside=tuple(dict.fromkeys([*self.beside, *factors])))

    def _if_sparse(self) -> Masking | None:
        mask, apart = self.mask, [*filter(None, self.ties), *self.picks]
        if mask.size > mask.most_joined * positions(apart):
            return None
        if mask.hot is None:
            return self
        stride = mask.stride(mask.hot)
        return self if any(tie.stride <= stride < tie.stride * tie.size for tie in apart) else None


def positions(ties: Iterable[Tie | None]) -> int:
    return math.prod(tie.size for tie in ties if tie)


def by_label(ties: Ties, atom: ir.Atom, labels: Sequence[int | None], blocks: Mapping[int, int]) -> dict[int, Tie]:
    """The ties of the axes whose positions an equation keeps apart."""
    return {
        label: tie
        for tie, label, size in zip(ties, labels, ir.shape(atom))
        if tie and label is not None and blocks[label] == size
    }


def along(labelled: Mapping[int, Tie], atom: ir.Atom, labels: Sequence[int | None], blocks: Mapping[int, int]) -> Ties:
    return tuple(
        labelled[label] if label is not None and label in labelled and blocks[label] == size else None
        for label, size in zip(labels, ir.shape(atom))
    )


def across(masking: Masking, eqn: ir.Eqn, source: int, target: int, graph: Graph) -> Masking | None:
    """Carry a masking from one value of an equation to another. Its operands are numbered first, then its results."""
    atoms, signature = [*eqn.invars, *eqn.outvars], graph.axes[eqn]
    old, new = atoms[source], atoms[target]
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None:
        return masking.tied(_reshaped(masking.ties, ir.shape(old), ir.shape(new)))
    if piece := _piece(eqn, source, target):
        return _into_piece(masking, piece, ir.shape(new))
    if (piece := _piece(eqn, target, source)) and piece.lost is None:
        ties = zip(masking.ties, piece.starts)
        return masking.tied(tie and tie._replace(start=tie.start + start) for tie, start in ties)
    labels = [*signature.operands, *signature.results]
    labelled = by_label(masking.ties, old, labels[source], signature.blocks)
    return masking.tied(along(labelled, new, labels[target], signature.blocks))


def _reshaped(ties: Ties, old: Sequence[int], new: Sequence[int]) -> Ties:
    """Neighbouring axes that follow neighbouring flags form one run, which the new axes may divide otherwise."""
    runs: dict[int, Tie] = {}  # by the distance between its elements
    shifted: dict[tuple[int, int], Tie] = {}
    last = None
    for axis, tie in reversed(list(enumerate(ties))):
        step = math.prod(old[axis + 1 :])
        if tie and tie.size < old[axis]:
            shifted[step, old[axis]] = tie
        elif tie and last and (last * runs[last].size, runs[last].stride * runs[last].size) == (step, tie.stride):
            runs[last] = runs[last]._replace(size=runs[last].size * tie.size)
        elif tie:
            runs[last := step] = tie

    def tie_of(step: int, size: int) -> Tie | None:
        for first, run in runs.items():
            if size > 1 and step % first == 0 and (first * run.size) % (step * size) == 0:
                return Tie(run.stride * step // first, size)
        return shifted.get((step, size))

    return tuple(tie_of(math.prod(new[axis + 1 :]), size) for axis, size in enumerate(new))


class _Piece(NamedTuple):
    """Where a value lies in a larger one, and the axis that it lacks."""

    starts: Sequence[int]
    lost: int | None = None


def _piece(eqn: ir.Eqn, whole: int, part: int) -> _Piece | None:
    name, params, inputs = eqn.primitive.name, eqn.params, len(eqn.invars)
    if name == "slice" and whole == 0 and set(params["strides"] or [1]) == {1}:
        return _Piece(params["start_indices"])
    if name == "pad" and part == 0 and whole == inputs:
        is_plain = all(min(low, high) >= 0 and not gap for low, high, gap in params["padding_config"])
        return _Piece([low for low, _, _ in params["padding_config"]]) if is_plain else None
    if name in ("split", "unstack") and whole == 0:
        pieces, number, axis, like = eqn.outvars, part - 1, params["axis"], eqn.invars[0]
    elif name in ("concatenate", "stack") and whole == inputs:
        pieces, number, like = eqn.invars, part, eqn.outvars[0]  # type: ignore[assignment]
        axis = params["axis" if name == "stack" else "dimension"]
    else:
        return None
    starts = [0] * len(ir.shape(like))
    if name in ("stack", "unstack"):
        starts[axis] = number
        return _Piece(starts, axis)
    starts[axis] = sum(ir.shape(other)[axis] for other in itertools.islice(pieces, number))
    return _Piece(starts)


def _into_piece(masking: Masking, piece: _Piece, shape: Sequence[int]) -> Masking | None:
    sizes = list(shape) if piece.lost is None else [*shape[: piece.lost], 1, *shape[piece.lost :]]
    ties: list[Tie | None] = []
    picks = []
    for tie, start, size in zip(masking.ties, piece.starts, sizes):
        fits = tie and start <= tie.start and tie.start + tie.size <= start + size
        ties.append(tie._replace(start=tie.start - start) if tie and fits else None)
        if tie and size == 1 and 0 <= start - tie.start < tie.size:
            picks.append(tie._replace(start=start - tie.start))
    if piece.lost is not None:
        del ties[piece.lost]
    return masking.tied(ties, picks)
