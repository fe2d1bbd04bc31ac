"""Put a convolution's features last, as XLA does by itself only outside all loops and branches."""

from __future__ import annotations

import functools
from typing import Any

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.convolutions.operands import (
    with_features_last,
)
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite


def _in_a_loop(x: Any, w: Any) -> Any:
    return lax.fori_loop(0, 2, lambda _, x: lax.conv(x, w / 8, (1,), "SAME"), x)


@spelling("conv_general_dilated", shields=True, examples=[Example(_in_a_loop, [(2, 32, 128), (32, 32, 3)])])
def features_last(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = ir.Convolution.of(eqn)
    if conv.has_features_last or not graph.is_in_loop_or_branch:
        return None
    return Rewrite(functools.partial(with_features_last, conv), eqn.invars, "this convolution has its features last")
