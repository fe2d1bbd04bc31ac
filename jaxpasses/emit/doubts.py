"""Results that only odd data can put in doubt, such as a matrix that is almost singular.

Their test is a cond, which ends XLA's kernels. So a pass can gather the tests of some code into one, after all of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import DOUBTED, UNLESS_DOUBTED, is_doubt
from jaxpasses.emit.attempts import Outcome, or_else


def all_of(flags: Any) -> Any:
    """As `all`. XLA vectorizes a sum of floats, and not that."""
    return jnp.where(flags, np.float32(0), np.float32(1)).sum() == 0


def either(is_sure: Any, fast: Callable[[], Any], original: Callable[[], Any]) -> Any:
    """For a test that comes first."""
    return lax.cond(is_sure, fast, DOUBTED.scope()(original))


def unless_doubted(outcome: Outcome, original: Callable[[], list[Any]]) -> list[Any]:
    with UNLESS_DOUBTED.scope():
        return or_else(outcome, DOUBTED.scope()(original))


def trusted_results(doubt: ir.Eqn) -> list[ir.Atom]:
    """The operands that such a cond passes through."""
    passing = ir.bodies(doubt)[1]
    return [passing.fixed[atom] if isinstance(atom, ir.Var) else atom for atom in passing.jaxpr.outvars]


def has_doubts(jaxpr: ir.Jaxpr) -> bool:
    return any(map(is_doubt, ir.walk(jaxpr)))


def trusting(jaxpr: ir.Jaxpr, operands: Sequence[Any]) -> Outcome:
    """Run a jaxpr as if nothing were in doubt, and say whether that was so."""
    values, tests = ir.Values.entering(jaxpr, operands), [jnp.array(True)]

    def rule(eqn: ir.Eqn) -> list[Any] | None:
        if is_doubt(eqn):
            is_sure, results = values.read(eqn.invars[0]) != 0, values.read_all(trusted_results(eqn))
        elif any(has_doubts(body.jaxpr) for body in ir.bodies(eqn)):
            is_sure, results = _trusting_bodies(eqn, values.read_all(eqn.invars))
        else:
            return None
        tests.append(is_sure)
        return results

    values.replay(jaxpr.eqns, rule)
    return ir.varying_like(functools.reduce(jnp.logical_and, tests), jaxpr.invars), values.read_all(jaxpr.outvars)


def can_be_trusting(jaxpr: ir.Jaxpr) -> bool:
    """Only conds and the bodies of loops hand their tests out."""

    def hands_out(body: ir.Body) -> bool:
        return body.gives_results if ir.Loop.of(body.parent) else ir.is_branch(body.parent)

    return all(hands_out(body) or not has_doubts(body.jaxpr) for eqn in ir.walk(jaxpr) for body in ir.bodies(eqn))


def _trusting_bodies(eqn: ir.Eqn, operands: Sequence[Any]) -> Outcome:
    if (loop := ir.Loop.of(eqn)) is None:
        branches = [functools.partial(trusting, body.jaxpr) for body in ir.bodies(eqn)]
        return lax.switch(operands[0], branches, operands[1:])
    tested, constants, start, stacked = loop.split(operands)

    def goes_on(carry: list[Any]) -> Any:
        assert loop.test is not None
        return ir.evaluate(loop.test, [*tested, *carry])[0]

    def step(state: Outcome, slices: list[Any]) -> tuple[Outcome, list[Any]]:
        is_sure, results = trusting(loop.body, [*constants, *state[1], *slices])
        carry, rows = results[: len(start)], results[len(start) :]
        if loop.lanes:
            flags, lanes = goes_on(state[1]), range(len(loop.lanes))
            carry = [lax.select(lax.broadcast_in_dim(flags, a.shape, lanes), a, b) for a, b in zip(carry, state[1])]
        return (state[0] & is_sure, carry), rows

    def test(state: Outcome) -> Any:
        """On doubtful values the loop might never end."""
        return state[0] & goes_on(state[1]).any()

    (is_sure, carry), rows = loop.rebuild(step, (ir.varying_like(jnp.array(True), eqn.invars), start), stacked, test)
    return is_sure, [*carry, *rows]
