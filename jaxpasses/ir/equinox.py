"""The primitives of Equinox, on which diffrax and optimistix build their loops. They are known by name."""

from __future__ import annotations

import pathlib
import sys
from typing import Any

import jax

from jaxpasses.ir import places
from jaxpasses.ir.build import trace_at
from jaxpasses.ir.read import Atom, Eqn, Jaxpr

# These only steer `vmap` and derivatives. Each is lowered by tracing its implementation.
EXPANDED = frozenset(
    {"linear_solve", "maybe_set", "nondifferentiable_backward", "nontraceable", "select_if_vmap", "vprim"}
)
# These reduce over all lanes of a `vmap`, also those whose loop has ended.
_ACROSS_LANES = frozenset({"unvmap_all", "unvmap_any", "unvmap_max"})
# These libraries use them only to skip work that no lane needs.
_TRUSTED = frozenset({"diffrax", "equinox", "lineax", "optimistix"})


def only_skips_work(eqn: Eqn) -> bool:
    """Whether `eqn` reduces over lanes in a place where no lane's result depends on the answer."""
    if eqn.primitive.name not in _ACROSS_LANES:
        return False
    callers = (path for path in places.files(eqn) if path.name != "_unvmap.py")
    caller = next(callers, None)
    return caller is not None and any(_holds(package, caller) for package in _TRUSTED)


def _holds(package: str, path: pathlib.Path) -> bool:
    return any(path.is_relative_to(folder) for folder in getattr(sys.modules.get(package), "__path__", ()))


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
