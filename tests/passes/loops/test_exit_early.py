import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, assert_close, normal, refusal, rewritten
from jax import lax

from jaxpasses import explain, ir, optimize, passes
from jaxpasses.passes import ExitEarly

EXIT = ExitEarly(every=1)
X, STEPS = normal(0, 3, 4), normal(1, 30, 3, 4)
# Never, at once, at different trips, and at the last.
INPUTS = [(X, np.int32(ends)) for ends in ([99, 3, 5], [0, 0, 0], [4, 9, 2], [29, 29, 28], [30, 1, 1])]


def trips_made(jaxpr, *args):
    """How often the body ran, told by its one sine."""
    made = 0

    def counting(eqn, values):
        nonlocal made
        made += eqn.primitive.name == "sin"
        return values

    def run(jaxpr, args):
        values = ir.Values.entering(jaxpr, args)

        def rule(eqn):
            operands = counting(eqn, values.read_all(eqn.invars))
            if eqn.primitive.name == "cond":
                return run(eqn.params["branches"][int(operands[0])], operands[1:])
            if eqn.primitive.name != "while":
                return None
            loop = ir.Loop(eqn)
            test_constants, constants, carry, _ = loop.split(operands)
            while run(loop.test, [*test_constants, *carry])[0]:
                carry = run(loop.body, [*constants, *carry])
            return carry

        values.replay(jaxpr.eqns, rule)
        return values.read_all(jaxpr.outvars)

    run(jaxpr, args)
    return made


def done_flags(x, ends, reverse=False):
    def step(state, inputs):
        (x, done, i), shift = state, inputs
        x = jnp.where(done[:, None], x, jnp.sin(x + shift))
        return (x, done | (i >= ends), i + 1), (x, jnp.where(done, -1, i), x.sum())

    return lax.scan(step, (x, jnp.zeros(3, bool), 0), STEPS, reverse=reverse)


def float_mask(x, ends):
    def step(i, state):
        x, key, total, alive = state
        key, use = jax.random.split(key)
        x = jnp.sin(x + jax.random.normal(use, x.shape))
        return x, key, total + alive * x[:, 0], alive * (1 - (i >= ends))

    return lax.fori_loop(0, 30, step, (x, jax.random.key(0), jnp.zeros(3), jnp.ones(3)))[2]


def derived_flag(x, ends):
    def step(_, state):
        x, left = state
        return jnp.where(left[:, None] > 0, jnp.sin(x), x), jnp.where(left > 0, left - 1, left)

    return lax.fori_loop(0, 30 + ends[1], step, (x, ends))


def in_a_cond(x, ends):
    def step(state, i):
        return lax.cond(state[1], lambda: state, lambda: (jnp.sin(state[0] + i), i >= ends.max())), None

    return lax.scan(step, (x, False), jnp.arange(30))[0]


def lengths(x, ends):
    return lax.fori_loop(0, 30, lambda i, x: jnp.where((i < ends)[:, None], jnp.sin(x), x), x)


def mask_in_the_data(x, ends):
    masks = (jnp.arange(30)[:, None, None] < ends[:, None]).astype(x.dtype)
    return lax.scan(lambda x, mask: (mask * jnp.sin(x) + (1 - mask) * x, mask * x), x, masks)


def batch_major(x, ends):
    def step(x, inputs):
        return jnp.where((inputs[0] < ends)[:, None], jnp.sin(x + inputs[1]), x), None

    return lax.scan(step, x, (jnp.arange(30), (STEPS.swapaxes(0, 1) * x[:, None]).swapaxes(0, 1)))[0]


def settling(x, ends):
    return lax.scan(lambda x, _: (jnp.minimum(x + 1, ends[:, None]), jnp.sin(x)), jnp.zeros_like(x), length=30)


def settling_with_a_run_time_count(x, ends):
    return lax.fori_loop(ends[2], 25 + ends[1], lambda _, y: jnp.minimum(y + 1 + jnp.sin(x) ** 2, ends[:, None]), x)


FUNCTIONS = [done_flags, float_mask, derived_flag, in_a_cond, lengths, mask_in_the_data, batch_major, settling]
FUNCTIONS += [settling_with_a_run_time_count, lambda x, ends: done_flags(x, ends, reverse=True)]


@pytest.mark.sweep
@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("fun", FUNCTIONS)
def test_it_ends_soon_after_the_last_lane(fun, every):
    one = ExitEarly(every)
    after = rewritten(one, fun, *INPUTS[2], differentiable=False)
    assert 5 <= trips_made(after, *INPUTS[2]) <= 11 + 2 * every
    assert_agree(one, fun, *INPUTS, differentiable=False)


def test_one_state_for_each_sequence_is_read():
    def fun(x, ends):
        return lax.scan(lambda x, shift: (jnp.sin(x + shift),) * 2, x, STEPS)[1][ends - 1, jnp.arange(3)]

    fast = optimize(fun, passes=[passes.ComputeParts(min_gain=0), passes.Simplify(), EXIT], verify=True)
    assert trips_made(explain(fast)(*INPUTS[2]).after, *INPUTS[2]) == 10
    assert_close([fast(*args) for args in INPUTS], [fun(*args) for args in INPUTS])


@pytest.mark.parametrize("length", [20, 21, 22, 23])
def test_a_cycle_ends_in_its_own_phase(length):
    def fun(x):
        return lax.scan(lambda x, _: (jnp.roll(x, 2, 1), jnp.sin(x)), x, length=length)

    assert trips_made(rewritten(ExitEarly(4), fun, X), X) <= 8
    assert_agree(ExitEarly(4), fun, (X,))


def test_zeros_of_either_sign_are_told_apart():
    fast = optimize(lambda x: lax.fori_loop(0, 21, lambda _, x: -x, x), passes=[EXIT])
    assert np.signbit(fast(jnp.zeros(2))).all()


def test_what_still_changes_keeps_the_loop_running():
    def run(update):
        def step(state, shift):
            x, done, other = state
            return update(jnp.where(done, x, x + shift), done, other, shift), None

        return lambda x: lax.scan(step, (x, False, x), STEPS)[0]

    refusal(EXIT, run(lambda x, done, other, shift: (x, done | (x.sum() > 0), other + shift)), X)
    refusal(EXIT, run(lambda x, done, other, shift: (x, shift.sum() > 0, other)), X)
    refusal(EXIT, run(lambda x, done, other, shift: (x, done ^ (x.sum() > 0), other)), X)
    refusal(EXIT, lambda x: lax.fori_loop(0, 30, lambda i, x: x * (i % 7), x), X)


def test_an_effect_keeps_every_trip():
    def fun(x):
        def step(_, state):
            jax.debug.callback(id, state[1])
            return jnp.where(state[1], state[0], state[0] + 1), state[1] | (state[0].sum() > 0)

        return lax.fori_loop(0, 30, step, (x, False))[0]

    assert "has an effect" in refusal(EXIT, fun, X)


def test_strict_keeps_products_with_a_zero_mask():
    assert "strict=True" in refusal(EXIT, float_mask, *INPUTS[0], strict=True)
    rewritten(EXIT, done_flags, *INPUTS[0], strict=True)


def test_derivatives_of_the_result():
    after = rewritten(EXIT, lengths, *INPUTS[2])
    got, want = (
        jax.grad(lambda x, f=f: f(x, INPUTS[2][1]).sum())(X) for f in (lambda *a: ir.evaluate(after, a)[0], lengths)
    )
    assert_close(got, want)
