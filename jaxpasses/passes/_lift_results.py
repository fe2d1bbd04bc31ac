"""Lift out of a cond the results that all its branches compute alike. A part of `MergeConds`.

    cond(p, lambda: (f(x), a), lambda: (f(x), b))   ->   f(x), cond(p, lambda: a, lambda: b)

Legal when the computation is pure.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.terms import Terms
from jaxpasses.context import Context
from jaxpasses.passes._base import plural


def lift_common_results(jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
    builder, terms = ir.Builder(jaxpr), Terms.of(jaxpr)
    for eqn in jaxpr.eqns:
        lifting = _Lifting(eqn, terms, context) if _is_in_range_branch(eqn, terms) else None
        if lifting and lifting.common:
            builder.emit(eqn.outvars, eqn.invars, lifting.build, eqn)
            context.applied(eqn, f"lifted out {plural(len(lifting.common), 'result')} that every branch computes alike")
        else:
            builder.keep(eqn)
    return builder.finish()


def _is_in_range_branch(eqn: ir.Eqn, terms: Terms) -> bool:
    return ir.is_branch(eqn) and terms[eqn.invars[0]].range.within(0, len(eqn.params["branches"]) - 1)


class _Lifting:
    def __init__(self, eqn: ir.Eqn, terms: Terms, context: Context) -> None:
        self.eqn = eqn
        self.bodies = ir.bodies(eqn)
        self.terms = [terms.enter(body) for body in self.bodies]
        self.common: list[int] = []
        self.lifted: list[ir.Eqn] = []
        first = self.bodies[0].jaxpr
        alike = [
            i
            for i, var in enumerate(eqn.outvars)
            if not ir.is_dropped(var)
            and len({self._name(body.index, body.jaxpr.outvars[i]) for body in self.bodies}) == 1
        ]
        # Terms compare values. Derivatives differ where one branch stops them.
        steps = (step for body in self.bodies for step in ir.walk(body.jaxpr))
        if alike and not (context.differentiable and any(step.primitive.name == "stop_gradient" for step in steps)):
            graph = DependenceGraph.of(first, differentiable=context.differentiable)
            impure = graph.descendants(node for node, pure in enumerate(graph.pure) if not pure)
            self.common = [i for i in alike if impure.isdisjoint(graph.producers([first.outvars[i]]))]
            nodes = graph.ancestors(graph.producers(first.outvars[i] for i in self.common))
            self.lifted = [graph.eqns[node] for node in sorted(nodes)]

    def _name(self, branch: int, atom: ir.Atom) -> Hashable:
        return self.terms[branch][atom], atom.aval

    def build(self, outer: ir.Values) -> list[Any]:
        index, *operands = outer.read_all(self.eqn.invars)
        first = self.bodies[0].jaxpr
        values = ir.Values.entering(first, operands)
        values.replay(self.lifted)
        # A branch that needs a lifted value again reads it, unless XLA would fuse its computation.
        stored = [var for eqn in self.lifted if eqn.primitive.name not in families.FUSIBLE for var in eqn.outvars]
        known = {self._name(0, var): values[var] for var in stored}
        rest = [i for i in range(len(first.outvars)) if i not in self.common]

        def run(body: ir.Body) -> list[Any]:
            def reuse(eqn: ir.Eqn) -> list[Any] | None:
                names = [self._name(body.index, var) for var in eqn.outvars]
                return [known[name] for name in names] if names and all(name in known for name in names) else None

            inner = ir.Values.entering(body.jaxpr, operands)
            inner.replay(body.jaxpr.eqns, reuse)
            return inner.read_all(body.jaxpr.outvars[i] for i in rest)

        results = dict(zip(rest, lax.switch(index, [functools.partial(run, body) for body in self.bodies])))
        return [results[i] if i in results else values.read(atom) for i, atom in enumerate(first.outvars)]
