"""Find the flags behind a predicate that was broadcast over the lanes of a batch."""

from __future__ import annotations

import dataclasses

from jaxpasses import ir
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.terms import Terms


@dataclasses.dataclass(frozen=True)
class Lanes:
    """A predicate as `source` spread along new axes.

    Attributes:
        axes: Where in the predicate each dimension of `source` lies, those of size 1 aside.
        negated: Whether the predicate is the negation of `source`.
    """

    source: ir.Var
    axes: tuple[int, ...]
    negated: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in ir.shape(self.source) if size != 1)


def find_lanes(predicate: ir.Var, graph: DependenceGraph, terms: Terms) -> Lanes:
    var, negated = predicate, False
    # For each dimension of `var` that is not of size 1, the dimension of `predicate` that it becomes.
    axes = [axis for axis, size in enumerate(ir.shape(var)) if size != 1]
    while eqn := graph.definition(var):
        name, operands = eqn.primitive.name, list(ir.variables(eqn.invars))
        mine = dict(zip(_wide_axes(var), axes))
        root = terms[var].polarity()[0]
        same = [other for other in operands if terms[other].polarity()[0] is root and ir.shape(other) == ir.shape(var)]
        if same and name != "pvary":
            negated ^= terms[same[0]] is not terms[var]
            var = same[0]
        elif operands and name == "broadcast_in_dim":
            var = operands[0]
            axes = [mine[eqn.params["broadcast_dimensions"][axis]] for axis in _wide_axes(var)]
        elif operands and name == "transpose":
            var = operands[0]
            axes = [mine[eqn.params["permutation"].index(axis)] for axis in _wide_axes(var)]
        elif operands and name in ("reshape", "squeeze") and _only_size_one_changes(eqn):
            var = operands[0]
        else:
            break
    return Lanes(var, tuple(axes), negated)


def _wide_axes(atom: ir.Atom) -> list[int]:
    return [axis for axis, size in enumerate(ir.shape(atom)) if size != 1]


def _only_size_one_changes(eqn: ir.Eqn) -> bool:
    old, new = ([size for size in ir.shape(atom) if size != 1] for atom in (eqn.invars[0], eqn.outvars[0]))
    return old == new and (eqn.primitive.name == "squeeze" or eqn.params["dimensions"] is None)


def guarded_value(eqn: ir.Eqn, graph: DependenceGraph) -> ir.Atom | None:
    """The `x` of `select(p, stop_gradient(x), x)`, with which `vmap` guards each operand of a cond."""
    if eqn.primitive.name != "select_n" or len(eqn.invars) != 3:
        return None
    _, stopped, value = eqn.invars
    source = graph.definition(stopped)
    if source is not None and source.primitive.name == "stop_gradient":
        stopped = source.invars[0]
    return value if stopped is value else None
