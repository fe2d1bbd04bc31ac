"""Find the legal spellings of an equation, and trace each once for all equations that are alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import jax

from jaxpasses import ir
from jaxpasses.analysis import memo
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.spelling import Spelling
from jaxpasses.rewriting import Hazard, Offer, alternatives
from jaxpasses.rewriting.answers import Rewrite


class _Priced(dict[Hashable, tuple[Offer, ir.Jaxpr]]):
    """The spellings that have been traced in one lowering."""


def legal_spellings(
    spellings: Sequence[Spelling], eqn: ir.Eqn, graph: Graph
) -> Iterator[tuple[Spelling, Offer, ir.Jaxpr]]:
    """Each comes with its offer, and with the code by which that was priced."""
    known = memo.shared(_Priced)
    for one in spellings:
        if eqn.primitive.name not in one.primitives or not has_plain_arrays(eqn):
            continue
        if (rewrite := one.match(eqn, graph)) is None:
            continue
        key = one, rewrite.remark, graph.is_in_loop_or_branch, signature(eqn), *(x.aval for x in rewrite.inputs)
        if key not in known:
            known[key] = _priced(one, rewrite, eqn, graph)
        offer, code = known[key]
        yield one, dataclasses.replace(offer, fun=rewrite.fun, inputs=rewrite.inputs), code


def signature(eqn: ir.Eqn) -> Hashable:
    return ir.operation_key(eqn), *(ir.atom_key(x) if isinstance(x, ir.Literal) else x.aval for x in eqn.invars)


def _priced(one: Spelling, rewrite: Rewrite, eqn: ir.Eqn, graph: Graph) -> tuple[Offer, ir.Jaxpr]:
    with ir.standard_settings(graph.jaxpr):
        code = ir.trace_at(eqn, lambda *args: jax.tree.leaves(rewrite.fun(*args)), rewrite.inputs)
    code = ir.flatten(code, differentiable=False)
    hazards = Hazard.NO_DERIVATIVE | (Hazard.NONE if one.shields else Hazard.INDEXES)
    if "cond" in ir.primitives_within(code):
        hazards |= Hazard.BRANCHES
    return alternatives.priced(eqn, code, rewrite.inputs, f"{rewrite.remark} ({one.name})", graph, hazards), code
