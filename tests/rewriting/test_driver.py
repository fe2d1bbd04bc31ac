"""What the driver decides, whatever the rule."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, count, names, normal, refusal, rewritten, run_pass
from jax import lax

from jaxpasses import explain, ir, optimize, passes
from jaxpasses.rewriting import Hazard, Offer, Pass, Rule
from jaxpasses.targets import Gain

X = normal(0, 64, 64)


@dataclasses.dataclass(frozen=True, eq=False)
class Only(Pass):
    rule: Rule

    def _rules(self, target):
        return [self.rule]


def sin_to_cos(min_gain=1, fun=jnp.cos, **details):
    return Only(Rule.for_each({"sin"}, lambda eqn, _: Offer(fun, eqn.invars, "done", **details), min_gain=min_gain))


@pytest.mark.parametrize(
    "hazard, context, reason",
    [(Hazard.DROPS_NAN, {"strict": True}, "strict=True"), (Hazard.INDEXES, {"device_count": 2}, "communication")],
)
def test_a_hazard_becomes_a_refusal_where_it_matters(hazard, context, reason):
    assert reason in refusal(sin_to_cos(hazards=hazard), jnp.sin, X, **context)
    rewritten(sin_to_cos(hazards=hazard), jnp.sin, X)
    rewritten(sin_to_cos(), jnp.sin, X, **context)


def test_code_without_a_derivative_borrows_the_old_one():
    one = sin_to_cos(hazards=Hazard.NO_DERIVATIVE, fun=lambda x: lax.stop_gradient(jnp.cos(x - np.pi / 2)))
    after = rewritten(one, jnp.sin, 1.0)
    assert_close(jax.grad(lambda x: ir.evaluate(after, [x])[0])(1.0), jnp.cos(1.0))


def test_a_price_is_held_against_min_gain():
    def price(target):
        return Gain(saving=3e-6, cost=1e-6)

    rewritten(sin_to_cos(2, price=price), jnp.sin, X)
    assert "too cheap" in refusal(sin_to_cos(4, price=price), jnp.sin, X)
    assert not refusal(sin_to_cos(4, price=lambda target: Gain(saving=1e-9, cost=1e-6)), jnp.sin, X)


def test_growth_is_allowed_in_proportion_to_the_time_saved():
    def one(share):
        jaxpr = jax.make_jaxpr(jnp.sin)(X)
        return sin_to_cos(price=lambda target: Gain(share * target.timing(jaxpr).of_body, 0), growth=1000)

    rewritten(one(0.5), jnp.sin, X)
    assert "compiling it again" in refusal(one(0.1), jnp.sin, X)


def saving(seconds, fun, **details):
    return lambda eqn: Offer(fun, eqn.invars, fun.__name__, price=lambda target: Gain(seconds, 0), **details)


@pytest.mark.parametrize("order", [1, -1])
def test_of_offers_for_the_same_work_the_one_that_saves_most_stands_in_either_order(order):
    offers = [saving(1e-6, jnp.cos), saving(1.0, jnp.tanh)][::order]
    one = Only(Rule.for_each({"sin"}, lambda eqn, _: [offer(eqn) for offer in offers]))
    _, after, remarks = run_pass(one, jnp.sin, X)
    assert names(after) == ["tanh"] and [remark.message for remark in remarks] == ["tanh"]


def test_a_better_offer_that_breaks_the_contract_displaces_nothing():
    offers = [saving(1e-6, jnp.cos), saving(1.0, jnp.tanh, hazards=Hazard.DROPS_NAN)]
    one = Only(Rule.for_each({"sin"}, lambda eqn, _: [offer(eqn) for offer in offers]))
    assert names(rewritten(one, jnp.sin, X, strict=True)) == ["cos"]


def test_growth_is_spent_within_a_pass():
    one = Only(Rule.for_each({"sin"}, lambda eqn, _: saving(1.0, jnp.cos, growth=3000)(eqn)))
    _, after, remarks = run_pass(one, lambda x: jnp.sin(jnp.sin(jnp.sin(x))), X)
    assert names(after) == ["cos", "cos", "sin"] and "used up" in remarks[0].message


def test_what_one_pass_has_added_is_lost_to_the_next():
    def long(x):
        return functools.reduce(lambda x, _: lax.neg(x), range(1000), x)

    first = Only(Rule.for_each({"exp"}, lambda eqn, _: saving(1.0, long)(eqn)))
    second = Only(Rule.for_each({"sin"}, lambda eqn, _: saving(1.0, jnp.cos, growth=7500)(eqn)))
    for chosen, sines in (([second], 0), ([first, second], 1)):
        assert count(explain(optimize(lambda x: jnp.sin(jnp.exp(x)), passes=chosen))(X).after, "sin") == sines


def test_of_overlapping_offers_without_a_price_the_first_stands():
    def propose(site):
        sin, cos = site.graph.eqns
        yield Offer(jnp.tanh, sin.invars, "both", at=cos, replaces=[0, 1])
        yield Offer(jnp.exp, sin.invars, "one", at=sin)

    _, after, remarks = run_pass(Only(Rule({"sin"}, propose)), lambda x: jnp.cos(jnp.sin(x)), X)
    assert names(after) == ["tanh"] and [remark.message for remark in remarks] == ["both"]


def test_a_group_that_would_make_a_cycle_is_left_out_with_its_companions():
    def propose(site):
        sin, _, add, exp = site.graph.eqns
        companion = Offer(jnp.log, exp.invars, at=exp)
        yield Offer(jnp.tanh, sin.invars, "cycle", at=add, replaces=[0, 2], companions=[companion])

    assert not refusal(Only(Rule({"sin"}, propose)), lambda x: jnp.exp((y := jnp.sin(x)) + jnp.cos(y)), X)


def test_a_body_with_two_callers_is_rewritten_once():
    inner = jax.checkpoint(jnp.sin)
    _, after, remarks = run_pass(sin_to_cos(), lambda x: inner(inner(x)), X)
    assert after.eqns[0].params["jaxpr"] is after.eqns[1].params["jaxpr"] and len(remarks) == 1


def shifted(x):
    return lax.dynamic_update_slice(x, 2 * x[:, :-1], (0, 1))


def test_a_write_that_shifts_its_own_buffer_is_right_beside_a_new_reshape():
    def fun(flags, x):
        return jnp.where(flags[:, None], shifted(jnp.cumsum(x, 1) @ jnp.eye(64)), x)

    flags = np.arange(64) % 32 == 0
    fast = optimize(fun, passes=[passes.CompactLanes(chunk=2, max_share=1, min_gain=0)], verify=True)
    assert_close(fast(flags, X), fun(flags, X))


@pytest.mark.parametrize("write", [lambda x, i: x.at[i].set(x[i] + 1), lambda x, i: x.at[i].set(x[i - 1])])
def test_a_write_of_whole_rows_stays_in_place(write):
    def fun(flag, x, i):
        return jnp.where(flag[:, None], write(x, i), x)

    fast = optimize(fun, passes=[passes.NarrowSelects(min_gain=0)])
    assert count(explain(fast)(X[0] > 0, X, 3).after, "cond") == 0
