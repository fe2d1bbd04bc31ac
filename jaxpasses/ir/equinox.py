"""The primitives of Equinox, on which diffrax and optimistix build their loops. They are known by name."""

from __future__ import annotations

from typing import Any

import jax

from jaxpasses.ir.build import trace_at
from jaxpasses.ir.read import Atom, Eqn, Jaxpr

# These only steer `vmap` and derivatives. Each is lowered by tracing its implementation.
EXPANDED = frozenset(
    {"linear_solve", "maybe_set", "nondifferentiable_backward", "nontraceable", "select_if_vmap", "vprim"}
)
# These reduce over the lanes of a `vmap`, to skip work that no lane needs. No lane's result depends on them.
ACROSS_LANES = frozenset({"unvmap_all", "unvmap_any", "unvmap_max"})


def expanded(eqn: Eqn) -> Jaxpr | None:
    implementation = eqn.primitive.impl
    if not getattr(implementation, "__module__", "").startswith(("equinox.", "lineax.")):
        return None

    def run(*args: Any) -> list[Any]:
        return jax.tree.leaves(implementation(*args, **eqn.params))

    return trace_at(eqn, run, eqn.invars, lower=True)


def lane_flags(test: Jaxpr) -> Atom | None:
    """In the test of one of Equinox's while loops, the flags of the lanes that go on. The others stay as they are."""
    is_theirs = any("equinox.internal.while_loop" in str(eqn.params.get("msg")) for eqn in test.eqns)
    reductions = [eqn for eqn in test.eqns if eqn.primitive.name == "unvmap_any"]
    return reductions[-1].invars[0] if is_theirs and reductions else None
