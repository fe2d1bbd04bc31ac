"""`rule`, `Rewrite` and `Refusal`, as a user meets them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, assert_close, count, line_of, mesh, normal, refusal, rewritten
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxpasses import Refusal, Rewrite, explain, optimize, passes, rule, tune

X = np.abs(normal(0, 4, 8))


def square(eqn, graph):
    x, exponent = eqn.invars
    if graph.constant(exponent) != 2:
        return Refusal("the exponent is not the constant 2")
    return Rewrite(lambda x: x * x, [x], "a power became a product")


SQUARE = rule("pow")(square)


def until_large(x):
    return lax.while_loop(lambda x: x.sum() < 50, lambda x: x**2.0 + 1.5, x)


PLACES = {
    "top": lambda x: x**2.0,
    "jit": jax.jit(lambda x: jnp.power(x, 2.0)),
    "scan": lambda x: lax.map(lambda row: row**2.0, x),
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: x**2.0, lambda: x),
    "checkpoint": jax.checkpoint(lambda x: x**2.0),
    "vmapped_while": jax.vmap(until_large),
    "vmapped_cond": jax.vmap(lambda x: lax.cond(x[0] > 1, lambda x, p: x**p, lambda x, p: x, x, 2.0)),
    "closed_over": lambda x: (lambda p: lax.fori_loop(0, 2, lambda _, x: jnp.cos(x) ** p, x))(jnp.full(8, 2.0)),
    "scanned_exponents": lambda x: lax.map(lambda pair: pair[0] ** pair[1], (x, jnp.full(4, 2.0))),
    "wider_exponent": lambda x: lax.pow(x[0, 0], jnp.full(3, 2.0)),
    "shard_map": jax.shard_map(lambda x: x**2.0, mesh=mesh(), in_specs=P("i"), out_specs=P("i")),
}


@pytest.mark.parametrize("place", PLACES)
def test_reaches_everywhere(place):
    assert count(rewritten(SQUARE, PLACES[place], X), "pow") == 0
    assert_agree(SQUARE, PLACES[place], (X,))


def test_a_shared_body_is_rewritten_for_the_callers_that_allow_it():
    power = jax.checkpoint(lambda x, p: x**p)

    def fun(x, p):
        return power(x, p), power(x, jnp.float32(2)), power(x, jnp.float32(3)), power(x + 1, jnp.float32(2))

    assert count(rewritten(SQUARE, fun, X, np.float32(2)), "pow") == 2
    assert_agree(SQUARE, fun, (X, np.float32(0.5)))


def test_a_carry_is_not_its_first_value():
    def fun(x):
        return lax.scan(lambda p, row: (p + 1, row**p), 2.0, x)

    assert refusal(SQUARE, fun, X) == "the exponent is not the constant 2"


def test_remarks_name_the_rule_and_the_line():
    def fun(x):
        squares = x**2.0
        return squares**0.5

    remarks = explain(optimize(fun, passes=[SQUARE]))(X).remarks
    assert {(r.pass_name, r.applied, r.source) for r in remarks} == {
        ("square", True, line_of(fun, "x**2.0")),
        ("square", False, line_of(fun, "**0.5")),
    }


def test_looks_at_producers_and_users():
    @rule(lax.log_p)
    def cancel(eqn, graph):
        inner = graph.producer(eqn.invars[0])
        if inner and inner.primitive.name == "exp" and graph.users(inner.outvars[0]) == [eqn]:
            return Rewrite(lambda x: x, inner.invars[0], "cancelled")

    assert not rewritten(cancel, lambda x: jnp.log(jnp.exp(x)), X).eqns
    assert not refusal(cancel, lambda x: jnp.log(y := jnp.exp(x)) + y, X)


def doubling(eqn, graph):
    return Rewrite(lambda x: 2 * jnp.sin(x), eqn.invars, "doubled")


def test_a_rule_that_changes_results_runs_once_and_under_a_derivative():
    fast = optimize(jnp.sin, passes=[rule("sin")(doubling), *passes.DEFAULT])
    assert_close((fast(1.0), jax.grad(fast)(1.0)), (2 * jnp.sin(1.0), 2 * jnp.cos(1.0)))


def test_a_rule_does_not_see_its_own_code():
    guarded = rule("log")(lambda eqn, graph: Rewrite(lambda x: lax.cond(x > 0, jnp.log, jnp.zeros_like, x), eqn.invars))
    assert count(rewritten(guarded, lambda xs: lax.map(jnp.log, xs), X[0]), "cond") == 1


def test_a_rule_for_speed_is_repeated_and_skipped_under_a_derivative():
    @rule(["pow "], speed_only=True)
    def halve(eqn, graph):
        if (n := graph.constant(eqn.invars[1])) in (2, 4, 8):
            return Rewrite(lambda x: x * x if n == 2 else (x * x) ** (n / 2), eqn.invars[:1], "halved")

    fast = optimize(lambda x: x**8.0, passes=[halve])
    assert count(explain(fast)(X).after, "pow") == 0
    assert "pow" in str(jax.make_jaxpr(jax.grad(fast))(1.0))


def test_a_failing_rule_is_left_out_only_if_it_is_for_speed():
    def broken(eqn, graph):
        return 1 / 0

    with pytest.raises(ZeroDivisionError):
        optimize(jnp.sin, passes=[rule("sin")(broken)])(X)
    with pytest.warns(UserWarning, match="broken failed"):
        assert_close(optimize(jnp.sin, passes=[rule("sin", speed_only=True)(broken)])(X), jnp.sin(X))


def test_only_a_rule_that_may_change_results_drops_a_callback():
    def native(eqn, graph):
        return Rewrite(jnp.sin, eqn.invars, "native")

    def fun(x):
        return jax.pure_callback(np.sin, x, x)

    assert count(rewritten(rule("pure_callback")(native), fun, X), "pure_callback") == 0
    assert "would not run" in refusal(rule("pure_callback", speed_only=True)(native), fun, X)


def test_tune_prints_a_rule_by_its_name():
    assert repr(tune(lambda x: x**2.0, budget=0.01, passes=[SQUARE])(X)) == "[square]"


@pytest.mark.parametrize(
    "answer, message",
    [
        (lambda eqn: jnp.cos, "must return a Rewrite, a list of them, a Refusal or None"),
        (lambda eqn: Rewrite(jnp.sum, eqn.invars[:1] * 0 + [X]), "no value that precedes it"),
        (lambda eqn: Rewrite(jnp.cos, eqn.outvars), "no value that precedes it"),
        (lambda eqn: Rewrite(lambda x: x[:2], eqn.invars), r"gives float32\[2,8\] in the place of float32\[4,8\]"),
        (lambda eqn: Rewrite(lambda x: x > 0, eqn.invars), r"gives bool\[4,8\]"),
        (lambda eqn: Rewrite(lambda x: (x, x), eqn.invars), "must give 1 results, not 2"),
        (lambda eqn: Rewrite(lambda x: [jax.debug.print("{}", x), x], eqn.invars), "adds the effect"),
    ],
)
def test_a_wrong_answer_is_explained(answer, message):
    with pytest.raises(TypeError, match=message):
        optimize(jnp.sin, passes=[rule("sin")(lambda eqn, graph: answer(eqn))])(X)


def test_wrong_decoration_is_explained():
    with pytest.raises(TypeError, match="needs the names of primitives"):
        rule(square)
    with pytest.raises(TypeError, match=r"must take \(eqn, graph\)"):
        rule("pow")(lambda eqn: None)


@pytest.mark.parametrize("order", [1, -1])
def test_the_fastest_of_several_rewrites_is_taken(order):
    @rule("pow", speed_only=True)
    def square(eqn, graph):
        by_logarithm = Rewrite(lambda x: jnp.exp(2 * jnp.log(x)), eqn.invars[:1], "by its logarithm")
        return [by_logarithm, Rewrite(lambda x: x * x, eqn.invars[:1], "by a product")][::order]

    remarks = explain(optimize(lambda x: x**2.0, passes=[square]))(jnp.ones(10_000)).remarks
    assert [remark.message for remark in remarks] == ["by a product"]


def test_the_original_stays_if_no_listed_rewrite_beats_it():
    @rule("mul")
    def by_power(eqn, graph):
        return [Rewrite(lambda x: x**2.0, eqn.invars[:1])]

    report = explain(optimize(lambda x: x * x, passes=[by_power]))(jnp.ones(10_000))
    assert report.after is report.before
