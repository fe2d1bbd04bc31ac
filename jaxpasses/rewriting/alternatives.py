"""Price other code for an equation in the same way as the equation itself: trace both, and time the traces."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.rewriting.offers import Hazard, Offer
from jaxpasses.targets import Gain, Target
from jaxpasses.targets.model.compiling import growth


def priced(eqn: ir.Eqn, code: ir.Jaxpr, inputs: Sequence[ir.Atom], remark: str, graph: Graph, hazards: Hazard) -> Offer:
    """An offer of `code`, which gives the results of `eqn` from `inputs`."""
    original, flat = alone(_only_for(eqn, inputs, graph)), ir.flatten(code, differentiable=False)
    price = functools.partial(gain, original, flat, graph.is_in_loop_or_branch)
    return Offer(code, inputs, remark, price=price, hazards=hazards, growth=growth(original, flat))


def gain(original: ir.Jaxpr, code: ir.Jaxpr, is_in_body: bool, target: Target) -> Gain:
    before, after = target.as_written(is_in_body).timing(original), target.at_worst.timing(code)
    return Gain(before.of_body, after.of_body + target.allocating(after.scratch - before.scratch))


def alone(eqns: Sequence[ir.Eqn]) -> ir.Jaxpr:
    """Some equations as a program that gives the results of the last."""
    inputs = ir.free_variables(eqns)

    def run(*args: Any) -> list[Any]:
        values = ir.Values(zip(inputs, args))
        values.replay(eqns[:-1])
        return ir.bind(eqns[-1], values.read_all(eqns[-1].invars))

    return ir.trace_at(eqns[-1], run, inputs)


def _only_for(eqn: ir.Eqn, inputs: Sequence[ir.Atom], graph: Graph) -> list[ir.Eqn]:
    """The equation, after the work that nothing needs once it reads `inputs` and not its own operands."""
    order, kept = graph.order, set(ir.variables(inputs))
    gone, pending = {order.node(eqn)}, [eqn]
    while pending:
        for node in order.producers(pending.pop().invars):
            results = order.eqns[node].outvars
            is_needed = any(var in kept or var in order.results for var in results)
            if node not in gone and order.pure[node] and not is_needed and gone.issuperset(order.after[node]):
                gone.add(node)
                pending.append(order.eqns[node])
    return [order.eqns[node] for node in sorted(gone)]
