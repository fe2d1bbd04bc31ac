"""A product that sums few terms, as that many elementwise products. They fuse with the work around them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.matrices.batch_last import stored
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite
from jaxpasses.targets.model.kernels import depth

_MOST_TERMS = 16
# An operand's terms are laid side by side first, if each is read more often than this.
_MOST_STRIDED_READS = 16
_EXAMPLES = [
    Example(jnp.matmul, [(2000, 4, 4), (2000, 4, 4)]),
    Example(functools.partial(jnp.einsum, "nxc,mxc->nmx"), [(30, 200, 3), (40, 200, 3)]),
]


@spelling("dot_general", "transpose", examples=_EXAMPLES)
def outer_products(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    """With a transpose after the product, it gives the axes in that order at once."""
    product = graph.producer(eqn.invars[0]) if eqn.primitive.name == "transpose" else eqn
    if product is None or product.primitive.name != "dot_general" or not has_plain_arrays(product):
        return None
    dtypes = {ir.dtype(atom) for atom in (*product.invars, *product.outvars)}
    if len(dtypes) > 1 or not ir.has_dtype(eqn.outvars[0], jnp.float32, jnp.float64, jnp.int32, jnp.int64):
        return None
    if ir.has_algorithm(product) or depth(product) > _MOST_TERMS:
        return None
    signature = graph.axes[product]
    result = [signature.results[0][axis] for axis in eqn.params.get("permutation", range(len(signature.results[0])))]
    summed = [label for label in signature.operands[0] if label not in result]

    def terms(operand: Any, labels: Sequence[Any]) -> Any:
        order = [labels.index(label) for label in (*summed, *result) if label in labels]
        sizes = [operand.shape[labels.index(label)] if label in labels else 1 for label in result]
        laid_out = lax.transpose(operand, order).reshape(-1, *sizes)
        return stored(laid_out) if ir.size(eqn.outvars[0]) > _MOST_STRIDED_READS * math.prod(sizes) else laid_out

    def build(*operands: Any) -> Any:
        return functools.reduce(lax.add, map(lax.mul, *map(terms, operands, signature.operands)))

    return Rewrite(build, product.invars, "this product is a sum of elementwise products")
