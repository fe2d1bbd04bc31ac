"""Prove that the last positions along an axis reach no result, given some things to test about masks and indices.

Those positions are the tail, and the others the head. A corner of a value is where some of its axes are in the tail
and the others in the head.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.vanishing import PRODUCTS, vanishing_results
from jaxpasses.analysis.masks.zeros import zeros_of
from jaxpasses.analysis.views import Step
from jaxpasses.passes.attention import lengths
from jaxpasses.passes.attention.lengths import Runs
from jaxpasses.passes.attention.softmax import Obstacle, Softmax

Corner = frozenset[int]

_HEAVY = frozenset({"conv_general_dilated", "dot_general"})
_SUMS = _HEAVY | {"reduce_sum", "scatter-add"}
_KEEPING_ZERO = frozenset({"abs", "sin", "sqrt", "square", "tanh"})
_READERS = frozenset({"dynamic_slice", "gather", "slice"})
_PLACING = frozenset({"dynamic_update_slice", "pad", "scatter-add"})


@dataclasses.dataclass(frozen=True)
class Vanishes:
    """An operand is `value` throughout a corner."""

    node: int
    position: int
    corner: Corner
    value: int = 0


@dataclasses.dataclass(frozen=True)
class Hides:
    """A mask of the softmax with this `exp` hides the tail from the head."""

    node: int


@dataclasses.dataclass(frozen=True)
class ReadsHead:
    node: int


@dataclasses.dataclass(frozen=True)
class Divides:
    """A divisor has no zero."""

    node: int


Claim = Vanishes | Hides | ReadsHead | Divides
Claims = frozenset[Claim]


class Tails:
    """The proof for the keys' axis of one softmax.

    Attributes:
        cuts: For each node that runs on the head alone, the axes to cut of its operands and then its results.
        readers: The nodes that read single positions of what those make.
        padded: The values that are zero in the tail, and that something reads whole.
    """

    def __init__(self, first: Softmax, softmaxes: Iterable[Softmax], graph: Graph) -> None:
        self.graph, self.first, order = graph, first, graph.order
        self.length: int = ir.shape(first.exp.outvars[0])[first.axis]
        self.softmaxes = {order.node(eqn): one for one in softmaxes for eqn in (one.maximum, one.exp)}
        # What comes before the first product is cheap. It runs whole, so that masks and random bits are as they were.
        self._late = order.descendants(node for node, eqn in enumerate(graph.eqns) if eqn.primitive.name in _HEAVY)
        self._erratic = order.descendants(node for node, eqn in enumerate(graph.eqns) if _is_erratic(eqn, graph))
        self.cuts = self.spread(first.axis)
        self.readers: dict[int, int] = {}
        self.padded: set[ir.Var] = set()
        self._claims: set[Claim] = set()
        self.zero: dict[ir.Var, dict[Corner, Claims]] = {}
        self.obstacle = next(filter(None, map(self._visit, sorted(self.cuts))), None)

    @functools.cached_property
    def claims(self) -> list[Claim]:
        """What must hold at run time, in the same order in every process."""
        return sorted(self._claims, key=lambda claim: (claim.node, repr(claim)))

    @functools.cached_property
    def nodes(self) -> list[int]:
        own = {*self.cuts, *self.readers}
        return sorted(own | self.graph.order.between(own))

    def fits(self, length: int) -> bool:
        """Whether each axis that is cut keeps two positions or more."""
        runs = (run for cut in self.cuts.values() for runs in cut for run in runs.values())
        return min(run.length for run in runs) - (self.length - length) > 1

    def sums(self, node: int) -> Corner:
        """The labels that a node cuts and reduces."""
        by_label, inputs = self._labels(node), len(self.graph.eqns[node].invars)
        kept = {label for labels in by_label[inputs:] for label in labels.values()}
        return Corner(label for labels in by_label for label in labels.values()) - kept

    def spread(self, axis: int) -> dict[int, list[dict[int, lengths.Run]]]:
        """For the late nodes that an axis of the first softmax reaches, where it lies in each of their values."""
        graph, cuts = self.graph, dict[int, list[dict[int, lengths.Run]]]()
        for var, runs in lengths.follow(self.first.exp.outvars[0], axis, graph, self._may_hold).items():
            for node in self._late.intersection([*graph.order.producers([var]), *graph.order.readers[var]]):
                eqn = graph.eqns[node]
                atoms = [*eqn.invars, *eqn.outvars]
                for own, place in itertools.product(runs, (i for i, atom in enumerate(atoms) if atom is var)):
                    for other, other_axis, run in lengths.linked(eqn, place, own, runs[own], graph):
                        cuts.setdefault(node, [{} for _ in atoms])[other][other_axis] = run
        return cuts

    def made(self, atom: ir.Atom) -> Runs | None:
        """The axes that are cut in a value, if a node makes it so."""
        node = self.graph.order.node_of.get(atom) if isinstance(atom, ir.Var) else None
        if node not in self.cuts:
            return None
        eqn = self.graph.eqns[node]
        return self.cuts[node][len(eqn.invars) + eqn.outvars.index(atom)] or None  # type: ignore[arg-type]

    def is_exact(self, var: ir.Var) -> bool:
        """Whether it is zero in all of the tail, so that it can be padded back."""
        return all(corner in self.zero.get(var, ()) for corner in _corners(self.made(var) or {}))

    def _may_hold(self, var: ir.Var) -> bool:
        """A constant or a broadcast may serve axes that have nothing to do with each other."""
        node = self.graph.order.node_of.get(var)
        is_shared = var in self.graph.constants or self.graph.terms[var].uniform or not ir.has_dtype(var, jnp.floating)
        return node in self._late or (not is_shared and ir.has_static_shape(var))

    def _visit(self, node: int) -> Obstacle | None:
        eqn, cut = self.graph.eqns[node], self.cuts[node]
        if not all(ir.is_unsharded(atom) for atom in (*eqn.invars, *eqn.outvars)):
            return Obstacle(eqn, "is sharded")
        for atom, runs in zip(eqn.invars, cut):
            if (self.made(atom) or runs) != runs:
                return Obstacle(eqn, "mixes them with the others")
        by_label, summed = self._labels(node), self.sums(node)
        if summed and node in self.softmaxes and (doubt := self.softmaxes[node].doubt):
            return doubt
        for tail in _corners(summed):
            if (claims := self._why_nothing(node, tail)) is None:
                return Obstacle(eqn, "counts them too")
            self._claims |= claims
        for var, labels in zip(eqn.outvars, by_label[len(eqn.invars) :]):
            self.zero[var] = {}
            for corner in _corners(labels):
                own = frozenset(labels[axis] for axis in corner)
                each = [self._why_zero(node, own | more) for more in (frozenset(), *_corners(summed))]
                if all(claims is not None for claims in each):
                    self.zero[var][corner] = Claims().union(*filter(None, each))
        return next(filter(None, map(self._visit_readers, eqn.outvars)), None)

    def _labels(self, node: int) -> list[dict[int, Any]]:
        """A name for each axis that is cut, the same for those that run together."""
        eqn, cut = self.graph.eqns[node], self.cuts[node]
        if eqn.primitive.name in ("pad", "reshape", "slice"):
            return [{axis: i for i, axis in enumerate(sorted(runs))} for runs in cut]
        signature = self.graph.axes[eqn]
        return [
            {axis: names[axis] for axis in runs} for runs, names in zip(cut, [*signature.operands, *signature.results])
        ]

    def _why_nothing(self, node: int, tail: Corner) -> Claims | None:
        """Why a reduction may leave out a corner."""
        name, softmax = self.graph.eqns[node].primitive.name, self.softmaxes.get(node)
        if softmax and tail == {softmax.axis}:
            return Claims([Hides(self.graph.order.node(softmax.exp))])
        if name == "scatter-add":
            return self._operand_zero(node, 2, tail)
        return self._why_zero(node, tail) if name in _SUMS else None

    def _why_zero(self, node: int, tail: Corner) -> Claims | None:
        """Why the result, or each term of a sum, is zero where these labels are in the tail."""
        graph, eqn = self.graph, self.graph.eqns[node]
        name, softmax, cut = eqn.primitive.name, self.softmaxes.get(node), self.cuts[node]
        if name == "exp":
            return Claims([Hides(node)]) if softmax and tail == {softmax.axis} else None
        if name == "slice" and cut[0] != cut[1]:  # Its tail begins in the operand's head.
            return None
        if name == "pad" and cut[0] != cut[2] and graph.constant(eqn.invars[1]) != 0:
            return None
        each = [self._operand_zero(node, position, tail) for position in range(len(eqn.invars))]
        if name in PRODUCTS:
            # A zero that has come this far is surer than a value that only looks like a mask.
            known = sorted(zip(each, eqn.invars), key=lambda pair: (not self.made(pair[1]), _untested(pair[0] or ())))
            return next((claims for claims, _ in known if claims is not None), None)
        if name in _KEEPING_ZERO or (name == "integer_pow" and eqn.params["y"] > 0):
            return each[0]
        is_zero = [claims is not None for claims in each]
        if name == "select_n" and len(each) == 3 and is_zero[1] != is_zero[2] and self._is_early(eqn.invars[0]):
            picks_zero = Vanishes(node, 0, self._corner(node, 0, tail), int(is_zero[2]))
            is_flagged = picks_zero.corner and ir.has_dtype(eqn.invars[0], jnp.bool_)
            return Claims([picks_zero, *(each[1] or each[2] or ())]) if is_flagged else None
        if not all(vanishing_results(eqn, is_zero, graph, trusts_divisors=True)):
            return None
        if name == "div" and not ir.is_backward(eqn) and not graph.constant(eqn.invars[1]):
            return None if self._corner(node, 1, tail) else Claims([Divides(node), *(each[0] or ())])
        if name == "select_n":
            each = each[1:]  # the cases, not the predicate
        elif name == "div":
            each = each[:1]  # the numerator
        return Claims().union(*filter(None, each))

    def _corner(self, node: int, position: int, tail: Corner) -> Corner:
        return Corner(axis for axis, label in self._labels(node)[position].items() if label in tail)

    def _operand_zero(self, node: int, position: int, tail: Corner) -> Claims | None:
        graph, eqn = self.graph, self.graph.eqns[node]
        atom, corner = eqn.invars[position], self._corner(node, position, tail)
        if graph.constant(atom) == 0:
            return Claims()
        if not corner or not isinstance(atom, ir.Var):
            return None
        if self.made(atom):
            return self.zero[atom].get(corner)
        # Only what looks like a mask is worth a test.
        maker = graph.producer(atom)
        is_placed = maker and maker.primitive.name in _PLACING and any(graph.constant(x) == 0 for x in maker.invars[:2])
        is_mask = self._is_early(atom) and any(
            zero.masking for zero in zeros_of(graph).of_operands(eqn, graph)[position]
        )
        return Claims([Vanishes(node, position, corner)]) if is_placed or is_mask else None

    def _is_early(self, atom: ir.Atom) -> bool:
        node = self.graph.order.node_of.get(atom) if isinstance(atom, ir.Var) else None
        return node not in self._late and node not in self._erratic

    def _visit_readers(self, var: ir.Var) -> Obstacle | None:
        order, runs = self.graph.order, self.made(var)
        if not runs:
            return None
        (node,) = order.producers([var])
        if order.eqns[node].primitive.name == "pad" and self.cuts[node][0] != self.cuts[node][2]:
            # The end of its head is the start of its operand's tail.
            if (claims := self._why_zero(node, Corner([0]))) is None or len(runs) > 1:
                return Obstacle(order.eqns[node], "moves them")
            self._claims |= claims
        whole = [reader for reader in order.readers[var] if reader not in self.cuts]
        if self.is_exact(var) and (whole or var in order.results):
            self._claims.update(*self.zero[var].values())
            self.padded.add(var)
            return None
        for reader in whole:
            eqn = order.eqns[reader]
            is_plain = len(runs) == 1 and all(run == (ir.shape(var)[axis], 1) for axis, run in runs.items())
            if eqn.primitive.name not in _READERS or var in eqn.invars[1:] or not is_plain or not order.pure[reader]:
                return Obstacle(eqn, "needs them too")
            (self.readers[reader],) = runs
            self._claims.add(ReadsHead(reader))
        return Obstacle(order.eqns[node], "gives a result for them too") if var in order.results else None


def _is_erratic(eqn: ir.Eqn, graph: Graph) -> bool:
    """Whether it makes flags that have nothing to do with padding, as dropout and the derivative of `max` do."""
    if eqn.primitive.name not in ("eq", "ge", "gt", "le", "lt", "ne"):
        return eqn.primitive.name in families.RANDOM
    sources = ir.variables(graph.view(atom, Step.REARRANGE | Step.SLICE | Step.COPY).source for atom in eqn.invars)
    computed = (var for var in sources if graph.producer(var) and var not in graph.constants)
    return any(not graph.range(var).integral for var in computed)


def _corners(names: Iterable[Any] | Mapping[Any, Any]) -> list[Corner]:
    return [Corner(some) for count in range(1, len(list(names)) + 1) for some in itertools.combinations(names, count)]


def _untested(claims: Iterable[Claim]) -> int:
    return sum(isinstance(claim, Vanishes) for claim in claims)
