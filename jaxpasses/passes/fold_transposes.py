"""Let a product read a matrix as it lies in memory.

    dot(x[1, i], transpose(w)[i, j])   ->   dot(x[1, i], w[j, i])

Always legal. XLA does this itself, except on CPU for a single row, where it fuses the transpose into a
loop that strides through memory. Where XLA must transpose a large operand anyway, to bring its batch axes
to the front, the operands are put in the order that lets it copy whole rows.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis import cost
from jaxpasses.analysis.axes import AxisTable, contract
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.transposes import Transposed, larger_side, reads_in_place, see_through_transposes
from jaxpasses.context import Context
from jaxpasses.passes._base import Pass


@dataclasses.dataclass(frozen=True)
class FoldTransposes(Pass):
    """Fold transposes into the dimension numbers of the products that use them.

    Attributes:
        max_rows: Fold only where the other operand has at most this many rows. The default is 1 on CPU;
            other platforms are left alone.
    """

    max_rows: int | None = None

    def __post_init__(self) -> None:
        self._require_at_least(0, *["max_rows"] * (self.max_rows is not None), whole=True)

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        most = int(context.platform == "cpu") if self.max_rows is None else self.max_rows
        return ir.rewrite_everywhere(jaxpr, lambda body, _: self._fold(body, most, context))

    def _fold(self, jaxpr: ir.Jaxpr, most_rows: int, context: Context) -> ir.Jaxpr:
        if not any(eqn.primitive.name == "dot_general" for eqn in jaxpr.eqns):
            return jaxpr
        graph, builder, machine = DependenceGraph.of(jaxpr), ir.Builder(jaxpr), cost.machine(context.platform)
        for eqn in jaxpr.eqns:
            sources = []
            if eqn.primitive.name == "dot_general" and all(map(ir.is_unsharded, (*eqn.invars, *eqn.outvars))):
                for side, atom in enumerate(eqn.invars):
                    pays = self.max_rows is not None or machine.traffic([atom]) > machine.kernel
                    folds = pays and _rows(eqn, 1 - side) <= most_rows
                    sources.append(see_through_transposes(atom, graph) if folds else Transposed.plain(atom))
            if any(source.moves for source in sources):
                inputs = [source.atom for source in sources]
                builder.emit(eqn.outvars, inputs, functools.partial(_dot, eqn, sources), eqn)
                context.applied(eqn, "this product reads its matrix as it is stored, without the transpose")
            elif sources and context.platform == "cpu" and _is_gathered_by_element(eqn, machine):
                builder.emit(eqn.outvars, eqn.invars, functools.partial(_swapped, eqn), eqn)
                context.applied(eqn, "swapped this product's operands, so that the large one is copied by rows")
            else:
                builder.keep(eqn)
        return builder.finish()


def _rows(eqn: ir.Eqn, side: int) -> int:
    summed, batch = (axes[side] for axes in eqn.params["dimension_numbers"])
    return ir.count(n for axis, n in enumerate(ir.shape(eqn.invars[side])) if axis not in (*summed, *batch))


def _dot(eqn: ir.Eqn, sources: list[Transposed], values: ir.Values) -> list[Any]:
    signature = AxisTable()[eqn]
    labels = [source.labels(names) for source, names in zip(sources, signature.operands)]
    operands = [source.read(values) for source in sources]
    with ir.located_at(eqn):
        return [contract(eqn, operands, labels, signature.results[0])]


def _is_gathered_by_element(eqn: ir.Eqn, machine: cost.Machine) -> bool:
    """XLA wants the summed axis last on the left, and not last on the right."""
    side = larger_side(eqn)
    large, small = eqn.invars[side], eqn.invars[1 - side]
    summed, batch = (axes[side] for axes in eqn.params["dimension_numbers"])
    last = len(ir.shape(large)) - 1
    is_lopsided = 8 * ir.size(small) <= ir.size(large) and 2 * ir.size(eqn.outvars[0]) <= ir.size(large)
    has_algorithm = not isinstance(eqn.params["precision"], tuple | None)
    if reads_in_place(eqn) or last in batch or has_algorithm or not is_lopsided:
        return False
    return (last in summed) == (side == 1) and machine.traffic([large]) > 4 * machine.kernel


def _swapped(eqn: ir.Eqn, values: ir.Values) -> list[Any]:
    signature, precision = AxisTable()[eqn], eqn.params["precision"]
    mirrored = eqn.replace(params={**eqn.params, "precision": precision and precision[::-1]})
    with ir.located_at(eqn):
        return [contract(mirrored, values.read_all(eqn.invars[::-1]), signature.operands[::-1], signature.results[0])]
