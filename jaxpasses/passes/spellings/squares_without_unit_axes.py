"""Drop the axes of size 1 from a sum of squares, as in the norms of a decoder that has one position."""

from __future__ import annotations

from typing import Any

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite
from jaxpasses.targets.model import releases


@spelling("reduce_sum", shields=True, examples=[Example(lambda x: (x * x).sum(-1), [(16, 1, 1024)])])
def squares_without_unit_axes(total: ir.Eqn, graph: Graph) -> Rewrite | None:
    square, summed = graph.producer(total.invars[0]), total.params["axes"]
    if square is None or not releases.slows_sum_of_squares(total, square) or not ir.is_unsharded(square.invars[0]):
        return None
    shape = ir.shape(square.invars[0])
    kept = [axis for axis, size in enumerate(shape) if size != 1 or axis in summed]

    def build(x: Any) -> Any:
        squares = lax.square(x.reshape([shape[axis] for axis in kept]))
        return lax.reduce_sum(squares, [kept.index(axis) for axis in summed]).reshape(ir.shape(total.outvars[0]))

    return Rewrite(build, square.invars[:1], "this sum of squares runs without its axes of size 1")
