"""One form for every loop, and dead code in and around loops."""

import jax
import jax.numpy as jnp
from helpers import assert_close, count, normal
from jax import lax

from jaxpasses import ir

X = normal(0, 3, 4)


def test_the_parts_of_a_scan():
    def fun(x, w):
        return lax.scan(lambda carry, row: ((carry[1] * w, carry[0] + row), row.sum()), (w, w), x, reverse=True)

    jaxpr = jax.make_jaxpr(fun)(X, X[0])
    loop = ir.Loop(jaxpr.eqns[0])
    assert loop.split("wabx") == ([], ["w"], ["a", "b"], ["x"])
    assert (loop.length, loop.lanes, len(loop.slices), len(loop.rows)) == (3, (), 1, 1)

    def step(carry, slices):
        results = ir.evaluate(loop.body, [X[0], *carry, *slices])
        return results[:2], results[2:]

    assert_close(jax.tree.leaves(loop.rebuild(step, [X[0], X[0]], [X])), jax.tree.leaves(fun(X, X[0])))


def test_the_parts_of_a_vmapped_while():
    def fun(x, limit, step):
        return lax.while_loop(lambda x: x.sum() < limit, lambda x: x + step, x)

    (eqn,) = jax.make_jaxpr(jax.vmap(fun, (0, None, None)))(X, 9.0, X[0] ** 2).eqns[-1:]
    loop = ir.Loop(eqn)
    assert loop.split("lsx") == (["l"], ["s"], ["x"], []) and (loop.lanes, loop.length) == ((3,), None)
    assert loop.carries[0].tested is loop.test.invars[1] and loop.carries[0].old is loop.body.invars[1]


def test_a_fixed_point_follows_carries_that_feed_each_other():
    (eqn,) = jax.make_jaxpr(lambda *xs: lax.scan(lambda c, _: ((c[1], c[2], -c[2]), None), xs, length=9))(*X).eqns
    assert ir.Loop(eqn).fixed_point([True, True, False], lambda c: [c[1], c[2], c[2]], min) == [False] * 3


def test_dropping_dead_code_keeps_the_bodies_in_which_nothing_is_dead():
    def fun(x):
        jnp.sin(x)
        alive = lax.cond(x[0, 0] > 0, jnp.cos, jnp.exp, x)
        return lax.scan(lambda c, row: ((c[0] + row, jnp.tanh(c[1])), None), (x[0], x[1]), alive)[0][0]

    before = jax.make_jaxpr(fun)(X)
    after = ir.drop_dead_code(before)
    assert count(after, "sin") == count(after, "tanh") == 0 and ir.drop_dead_code(after) is after
    (cond,) = [eqn for eqn in before.eqns if eqn.primitive.name == "cond"]
    assert any(eqn is cond for eqn in after.eqns)
