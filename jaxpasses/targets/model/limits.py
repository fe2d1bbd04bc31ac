"""How long an equation would take if nothing but the machine's arithmetic and memory held it back."""

from __future__ import annotations

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.targets.model import kernels
from jaxpasses.targets.model.target import Target

# In cheap elementwise operations.
_VECTORIZED = 6


def least_seconds(eqn: ir.Eqn, body: ir.Jaxpr, target: Target) -> float:
    name = eqn.primitive.name
    if name in ("dot_general", "conv_general_dilated") or name in families.FACTORIZATIONS:
        arithmetic = target.flop * ir.count(kernels.extent(eqn))
    elif name in families.MODERATE_ELEMENTWISE:  # Each has a form that is vectorized.
        arithmetic = min(kernels.arithmetic(eqn, target), _VECTORIZED * target.element * ir.size(eqn.outvars[0]))
    elif name in families.ELEMENTWISE or name in ("fft", "sort"):
        arithmetic = kernels.arithmetic(eqn, target) / (4 if name == "sort" else 1)
    else:
        arithmetic = 0.0
    if name in families.FUSIBLE or ir.bodies(eqn):
        return min(arithmetic + target.traffic(eqn.outvars), target.timing(body).seconds(eqn))
    moved = [ir.slices_of(eqn)] * 2 if name in families.WRITES or name == "gather" else [*eqn.invars, *eqn.outvars]
    return target.kernel + max(target.on_its_cores(arithmetic), target.traffic(moved))
