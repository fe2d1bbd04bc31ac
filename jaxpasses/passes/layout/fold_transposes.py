"""Let a product read a matrix as it lies in memory.

    dot(x[1, i], transpose(w)[i, j])   ->   dot(x[1, i], w[j, i])

Always legal. XLA does this itself, except on CPU for a single row, where it fuses the transpose into a
loop that strides through memory. Where XLA must transpose a large operand anyway, to bring its batch axes
to the front, the operands are put in the order that lets it copy whole rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.axes import Signature
from jaxpasses.analysis.views import Step, View
from jaxpasses.emit.moving import contract, converted_source
from jaxpasses.passes.layout.tall_matrices import store_by_columns
from jaxpasses.rewriting import Offer, Pass, Rule, Site
from jaxpasses.targets import Target
from jaxpasses.targets.prices import layouts


@dataclasses.dataclass(frozen=True)
class FoldTransposes(Pass):
    """Fold transposes into the dimension numbers of the products that use them.

    Attributes:
        max_rows: Fold only where the other operand has at most this many rows. The default is 1 on CPU;
            other platforms are left alone.
    """

    max_rows: int | None = None

    def __post_init__(self) -> None:
        if self.max_rows is not None:
            self._require_at_least(0, "max_rows", whole=True)

    def _rules(self, target: Target) -> Sequence[Rule]:
        return [Rule.for_each({"dot_general"}, self._propose), Rule.for_each(ir.LOOPS, store_by_columns, repeats=True)]

    def _propose(self, dot: ir.Eqn, site: Site) -> Offer | None:
        operands = [self._as_stored(dot, side, site) for side in (0, 1)]
        if any(operand.is_transposed for operand in operands):
            build = functools.partial(_folded, dot, site.graph.axes[dot], operands)
            remark = "this product reads its matrix as it is stored, without the transpose"
            rewrite = Offer.replaying(build, [operand.source for operand in operands], remark)
        elif layouts.is_worth_swapping(dot, site.target) and isinstance(dot.params["precision"], tuple | None):
            remark = "swapped this product's operands, so that the large one is copied by rows"
            rewrite = Offer(functools.partial(_swapped, dot, site.graph.axes[dot]), dot.invars, remark)
        else:
            return None
        return rewrite if all(map(ir.is_unsharded, (*dot.invars, *dot.outvars))) else None

    def _as_stored(self, dot: ir.Eqn, side: int, site: Site) -> View:
        """An operand without its transposes, if it is worth reading that way."""
        plain, target = View.plain(dot.invars[side]), site.target
        most_rows = layouts.rows_to_fold(target) if self.max_rows is None else self.max_rows
        if _rows(dot, 1 - side) > most_rows:
            return plain
        stored = site.graph.view(dot.invars[side], Step.TRANSPOSE | Step.CAST)
        if self.max_rows is None and stored.is_transposed and not layouts.is_worth_folding(stored, site.graph, target):
            return plain
        return stored


def _rows(dot: ir.Eqn, side: int) -> int:
    summed, batch = (axes[side] for axes in dot.params["dimension_numbers"])
    return ir.count(n for axis, n in enumerate(ir.shape(dot.invars[side])) if axis not in (*summed, *batch))


def _folded(dot: ir.Eqn, signature: Signature, operands: Sequence[View], values: ir.Values) -> list[Any]:
    labels = [operand.labels(names) for operand, names in zip(operands, signature.operands)]
    arrays = [converted_source(operand, values) for operand in operands]
    with ir.located_at(dot):
        return [contract(dot, arrays, labels, signature.results[0])]


def _swapped(dot: ir.Eqn, signature: Signature, left: Any, right: Any) -> list[Any]:
    precision = dot.params["precision"]
    mirrored = dot.replace(params={**dot.params, "precision": precision and precision[::-1]})
    with ir.located_at(dot):
        return [contract(mirrored, [right, left], signature.operands[::-1], signature.results[0])]
