"""Keep a sum of products from the kernel that one release of XLA miscompiles.

Ordinary programs meet this fault, so it is mended even where nothing else was rewritten.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.copies import Copies, has_plain_arrays
from jaxpasses.analysis.views import Step
from jaxpasses.emit.parts import one_copy
from jaxpasses.rewriting.offers import Offer
from jaxpasses.rewriting.passes import Pass
from jaxpasses.rewriting.rules import Rule, Site
from jaxpasses.targets import Target
from jaxpasses.targets.model import releases

_REMARK = "kept this sum of products from a kernel that this release of XLA can miscompile"


class RepairSums(Pass):
    def _rules(self, target: Target) -> Sequence[Rule]:
        return [Rule({"reduce_sum"}, _propose)]


def _propose(site: Site) -> Iterator[Offer]:
    graph, copies = site.graph, functools.cache(lambda: Copies(site.graph))
    for total in site.matches:
        (terms,), (result,) = total.invars, total.outvars
        if not has_plain_arrays(total) or not releases.miscompiles_sums_of_products(result, site.target):
            continue
        product = graph.producer(graph.view(terms, Step.REARRANGE | Step.COPY | Step.CAST).source)
        if not product or product.primitive.name != "mul" or not ir.has_dtype(result, jnp.floating):
            continue
        left, right = (_varying_axes(factor, copies()) for factor in product.invars)
        is_direct, summed = product.outvars[0] is terms, set(total.params["axes"])
        if left == right or not left & right or (is_direct and not summed & left & right):
            continue
        # Weights along the last axis alone were never seen to fail, and that kernel is the fastest for them.
        if is_direct and summed == {max(left | right)} and summed in (left, right):
            continue
        if is_direct and left - right and right - left and summed <= left & right:
            build = functools.partial(_as_matrix_product, total, product, copies())
            yield Offer.replaying(build, product.invars, _REMARK, at=total)
        else:
            yield Offer(functools.partial(_as_plain_loop, total), [terms], _REMARK, at=total)


def _varying_axes(factor: ir.Atom, copies: Copies) -> set[int]:
    return {axis for axis, size in enumerate(ir.shape(factor)) if size not in (1, copies[factor].get(axis))}


def _as_matrix_product(total: ir.Eqn, product: ir.Eqn, copies: Copies, values: ir.Values) -> list[Any]:
    (result,), axes = total.outvars, list(range(len(ir.shape(product.outvars[0]))))
    left, right = (one_copy(factor, copies, values).astype(ir.dtype(result)) for factor in product.invars)
    kept = [axis for axis in axes if axis not in total.params["axes"]]
    return [jnp.broadcast_to(jnp.einsum(left, axes, right, axes, kept, precision="highest"), ir.shape(result))]


def _as_plain_loop(total: ir.Eqn, terms: Any) -> Any:
    """YNNPACK takes no reduction that rounds, even to the precision that it has."""
    wide = jnp.promote_types(terms.dtype, jnp.float32)
    bits = jnp.finfo(wide)

    def add(a: Any, b: Any) -> Any:
        return lax.reduce_precision(a + b, bits.nexp, bits.nmant)

    return lax.reduce(terms.astype(wide), np.zeros((), wide), add, total.params["axes"]).astype(terms.dtype)
