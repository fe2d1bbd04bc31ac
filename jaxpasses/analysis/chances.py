"""How likely a flag is that the program draws at random. This is a guess, and only prices may rest on it."""

from __future__ import annotations

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.views import Step

_FROM_BITS = families.CHEAP_ELEMENTWISE | families.REARRANGING | {"bitcast_convert_type"}


def is_dropout(mask: ir.Atom, graph: Graph) -> bool:
    """Whether it is drawn as by `bernoulli`, with a constant chance of half or more."""
    test = graph.producer(graph.view(mask, Step.SPREAD | Step.CAST).source)
    if test is None or test.primitive.name != "lt" or not 0.5 <= (graph.constant(test.invars[1]) or 0) <= 1:
        return False
    eqn = graph.producer(test.invars[0])
    while eqn and eqn.primitive.name in _FROM_BITS:
        eqn = graph.producer(
            max(eqn.invars, key=lambda atom: (isinstance(atom, ir.Var) and atom not in graph.constants, ir.size(atom)))
        )
    return eqn is not None and eqn.primitive.name == "random_bits"
