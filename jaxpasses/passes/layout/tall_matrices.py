"""Store a tall matrix of a few columns by its columns, before a loop multiplies it again and again.

    loop(x[rows, 3] @ w, g @ x[rows, 3])   ->   columns = x.T; loop(w @ columns[3, rows], columns[3, rows] @ g)

Legal when only products read it in the loop. A part of `FoldTransposes`.
"""

from __future__ import annotations

import functools

from jaxpasses import ir
from jaxpasses.passes.layout.caches import can_enter
from jaxpasses.passes.layout.storage import Storage
from jaxpasses.rewriting import Hazard, Offer, Site
from jaxpasses.targets.model import kernels
from jaxpasses.targets.prices import layouts


def store_by_columns(loop: ir.Eqn, site: Site) -> Offer | None:
    for matrix in ir.variables(loop.invars):
        if not ir.is_unsharded(matrix) or len(ir.shape(matrix)) != 2 or not ir.has_static_shape(matrix):
            continue
        uses = _Uses(matrix)
        if not kernels.is_beside_a_short_axis(matrix, site.target) or not uses.follow(matrix, loop, runs=1):
            continue
        price = functools.partial(layouts.storing_by_columns, matrix, uses.products)
        if not price(site.target).pays(site.rule.min_gain):
            continue
        inputs = ir.free_variables([loop])
        code = Storage({matrix: dict.fromkeys(uses.names, (1, 0))}).trace([loop], inputs, loop.outvars, loop)
        remark = f"the matrix {list(ir.shape(matrix))} is stored by its columns for the products in this loop"
        return Offer(code, inputs, remark, price=price, hazards=Hazard.INDEXES)
    return None


class _Uses:
    """A matrix's variables in all bodies, and each product with the side that reads it and how often it runs."""

    def __init__(self, matrix: ir.Var) -> None:
        self.names = [matrix]
        self.products: list[tuple[ir.Eqn, int, int]] = []

    def follow(self, var: ir.Var, reader: ir.Eqn, runs: int) -> bool:
        """Whether this reader is a product, or only hands the matrix to products."""
        places = [position for position, atom in enumerate(reader.invars) if atom is var]
        if reader.primitive.name == "dot_general":
            self.products += [(reader, side, runs) for side in places]
            return True
        if not can_enter(reader):
            return False
        for body in ir.bodies(reader):
            inner = [name for name, atom in body.fixed.items() if atom is var]
            if len(inner) < sum(source in places for source in body.sources):
                return False
            self.names += inner
            for name in inner:
                readers = [eqn for eqn in body.jaxpr.eqns if any(atom is name for atom in eqn.invars)]
                if any(atom is name for atom in body.jaxpr.outvars):
                    return False
                if not all(self.follow(name, eqn, runs * ir.trip_count(reader)) for eqn in readers):
                    return False
        return True
