"""Let a product read a matrix as it lies in memory.

    dot(x[1, i], transpose(w)[i, j])   ->   dot(x[1, i], w[j, i])

Always legal. XLA does this itself, except on CPU for a single row, where it fuses the transpose into a
loop that strides through memory.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis import cost
from jaxpasses.analysis.axes import AxisTable, contract
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.transposes import Transposed, see_through_transposes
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
        if not {"transpose", "dot_general"} <= {eqn.primitive.name for eqn in jaxpr.eqns}:
            return jaxpr
        graph, builder, machine = DependenceGraph(jaxpr), ir.Builder(jaxpr), cost.machine(context.platform)
        for eqn in jaxpr.eqns:
            sources = []
            if eqn.primitive.name == "dot_general" and all(map(ir.is_unsharded, (*eqn.invars, *eqn.outvars))):
                for side, atom in enumerate(eqn.invars):
                    pays = self.max_rows is not None or machine.traffic([atom]) > machine.kernel
                    folds = pays and _rows(eqn, 1 - side) <= most_rows
                    sources.append(see_through_transposes(atom, graph) if folds else Transposed.plain(atom))
            if any(source.moves for source in sources):
                builder.emit(
                    eqn.outvars, [source.atom for source in sources], functools.partial(_dot, eqn, sources), eqn
                )
                context.applied(eqn, "this product reads its matrix as it is stored, without the transpose")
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
