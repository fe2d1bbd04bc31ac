"""What a rule may ask about one body of the program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import memo, views
from jaxpasses.analysis.axes import AxisTable
from jaxpasses.analysis.counting import count_of
from jaxpasses.analysis.dependence import Dependences
from jaxpasses.analysis.predicates import Known, Range, Terms

T = TypeVar("T")


class Graph:
    """Facts about one jaxpr, found when they are first asked for. They take in the loops and branches around it.

    Rules of your own may use `constant`, `producer` and `users`. The rest serves the built-in passes.
    """

    def __init__(
        self,
        jaxpr: ir.Jaxpr,
        *,
        differentiable: bool = True,
        outer: tuple[Graph, ir.Body] | None = None,
        in_callers_loop: bool = False,
    ) -> None:
        self.jaxpr = jaxpr
        self.eqns: Sequence[ir.Eqn] = jaxpr.eqns
        self.differentiable = differentiable
        self.outer = outer
        self.scope: ir.Scope = outer[0].scope.enter(outer[1]) if outer else ir.Scope(in_callers_loop=in_callers_loop)
        self.has_looked_outside = False
        # Whether it has read more of the code around it than `known_inputs` says.
        self.has_read_outer_values = False
        self._answers: dict[object, Any] = {}

    def constant(self, atom: ir.Atom) -> float | None:
        """The number that every element of `atom` holds, or None if there is no such number or it is not known."""
        return self.range(atom).value

    def producer(self, atom: ir.Atom) -> ir.Eqn | None:
        """The equation of this body that computes `atom`. An input or a literal has none."""
        return self.order.definition(atom)

    def users(self, var: ir.Var) -> list[ir.Eqn]:
        """The equations of this body that read `var`, in their order."""
        return [self.eqns[node] for node in self.order.readers[var]]

    def range(self, atom: ir.Atom) -> Range:
        return self.terms.range_of(atom)

    def view(self, atom: ir.Atom, through: views.Step) -> views.View:
        """The earliest value that holds the data of `atom`, looking back through the steps named."""
        return views.view(self, atom, through)

    @property
    def is_in_loop_or_branch(self) -> bool:
        if self.outer is None:
            return self.scope.in_callers_loop
        graph, body = self.outer
        return body.parent.primitive.name in {*ir.LOOPS, "cond"} or graph.is_in_loop_or_branch

    def enter(self, body: ir.Body) -> Graph:
        return Graph(body.jaxpr, differentiable=self.differentiable, outer=(self, body))

    def replaced_by(self, jaxpr: ir.Jaxpr) -> Graph:
        """The graph of a rewritten form of this body, which has the same inputs."""
        if jaxpr is self.jaxpr:
            return self
        in_loop = self.scope.in_callers_loop
        return Graph(jaxpr, differentiable=self.differentiable, outer=self.outer, in_callers_loop=in_loop)

    @functools.cached_property
    def order(self) -> Dependences:
        return Dependences.of(self.jaxpr, differentiable=self.differentiable)

    @functools.cached_property
    def constants(self) -> set[ir.Var]:
        """The values that depend on no input of this body."""
        nodes = self.order.loop_invariant(self.jaxpr.constvars)
        return {var for node in nodes for var in self.eqns[node].outvars}.union(self.jaxpr.constvars)

    @functools.cached_property
    def axes(self) -> AxisTable:
        return memo.shared(AxisTable)

    @functools.cached_property
    def known_inputs(self) -> tuple[Known, ...]:
        self.has_looked_outside = True
        if self.outer is None:
            return ()
        graph, body = self.outer
        counts = {var: count_of(atom, graph) for var, atom in body.fixed.items() if _is_integer_array(var)}
        known = zip(body.jaxpr.invars, graph.terms.known_inputs(body))
        return tuple(one._replace(count_along=counts[var]) if counts.get(var) else one for var, one in known)

    @functools.cached_property
    def terms(self) -> Terms:
        return Terms.of(self.jaxpr, self.known_inputs)


def per_graph(analyse: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Keep the answer of an analysis with the graph that it was asked of."""

    @functools.wraps(analyse)
    def kept(graph: Graph) -> T:
        if analyse not in graph._answers:
            graph._answers[analyse] = analyse(graph)
        return graph._answers[analyse]

    return kept


def _is_integer_array(var: ir.Var) -> bool:
    return bool(ir.shape(var)) and ir.has_dtype(var, jnp.integer)
