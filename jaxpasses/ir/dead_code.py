"""Drop what jit itself would drop.

JAX's own pass copies every body, which would lose all that is known about those in which nothing is dead.
So it is asked about one equation at a time, and an equation is kept as it is unless something in it goes.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

from jax.extend import core
from jax.interpreters import partial_eval

from jaxpasses.ir import read
from jaxpasses.ir.bodies import bodies, rewrite_bodies
from jaxpasses.ir.read import Eqn, Jaxpr, Var

# The jaxprs in which nothing is dead while all their results are read.
_ALIVE: weakref.WeakSet[core.Jaxpr] = weakref.WeakSet()


def drop_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """Returns `jaxpr` itself if there is none."""
    if jaxpr.jaxpr in _ALIVE:
        return jaxpr
    needed, kept = set(read.variables(jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if live := _live_part(eqn, [var in needed for var in eqn.outvars], jaxpr):
            kept.append(live)
            needed.update(read.variables(live.invars))
    kept.reverse()
    if len(kept) < len(jaxpr.eqns) or any(new is not old for new, old in zip(kept, jaxpr.eqns)):
        jaxpr = core.ClosedJaxpr(jaxpr.jaxpr.replace(eqns=kept), jaxpr.consts)
    _ALIVE.add(jaxpr.jaxpr)
    return jaxpr


def _live_part(eqn: Eqn, is_read: Sequence[bool], around: Jaxpr) -> Eqn | None:
    if not eqn.effects and not any(is_read):
        return None
    if not eqn.effects and eqn.primitive not in partial_eval.dce_rules:
        return rewrite_bodies(eqn, lambda body: drop_dead_code(body.jaxpr))
    if not eqn.effects and all(is_read) and eqn.primitive.name in ("cond", "scan"):
        eqn = rewrite_bodies(eqn, lambda body: drop_dead_code(body.jaxpr))
        readers_of_operands = zip(*(read.inputs_read(body.jaxpr.jaxpr) for body in bodies(eqn)))
        if all(map(any, readers_of_operands)):
            return eqn
    if any(map(read.is_ref, eqn.outvars)) and any(is_read):  # No jaxpr may return one.
        return eqn
    live = _ask_jax(eqn, list(itertools.compress(eqn.outvars, is_read)), around)
    # JAX does not descend into a while loop.
    return live and rewrite_bodies(live, lambda body: drop_dead_code(body.jaxpr))


def _ask_jax(eqn: Eqn, results: list[Var], around: Jaxpr) -> Eqn | None:
    names = around.jaxpr.debug_info.with_unknown_names()
    alone = core.Jaxpr([], read.free_variables([eqn]), results, [eqn], eqn.effects, names, around.jaxpr.is_high)
    live, _ = partial_eval.dce_jaxpr(alone, [True] * len(results), instantiate=True)
    if not live.eqns:
        return None
    return eqn if _weight(live.eqns[0]) == _weight(eqn) else live.eqns[0]


def _weight(eqn: Eqn) -> int:
    return 1 + len(eqn.invars) + len(eqn.outvars) + sum(map(_weight_of_body, read.nested_jaxprs(eqn)))


@read.per_jaxpr
def _weight_of_body(jaxpr: core.Jaxpr) -> int:
    return sum(map(_weight, jaxpr.eqns))
