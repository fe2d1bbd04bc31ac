import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, count, find, normal, refusal, rewritten
from jax import lax

from jaxpasses import explain, ir
from jaxpasses.passes import ComputeParts

PARTS = ComputeParts(min_gain=0)
STEPS = normal(0, 20, 6)

READERS = {
    "last": lambda ys, i: ys[-1],
    "first": lambda ys, i: ys[0],
    "every_fourth": lambda ys, i: ys[::4],
    "every_third_from_two": lambda ys, i: ys[2:15:3],
    "tail": lambda ys, i: ys[-5:],
    "both_ends": lambda ys, i: (ys[0], ys[-1]),
    "run_time": lambda ys, i: ys[i],
    "run_time_window": lambda ys, i: lax.dynamic_slice_in_dim(ys, i, 3),
}


def stacked(jaxpr):
    return [ir.shape(var) for eqn in find(jaxpr, "scan") for var in eqn.outvars if ir.shape(var)[:1] == (20,)]


@pytest.mark.sweep
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("width", [6, 6000])
@pytest.mark.parametrize("name", READERS)
def test_only_the_rows_that_are_read_are_kept(name, width, reverse):
    def fun(xs, i):
        def step(u, x):
            new = jnp.sin(u + jnp.resize(x, width))
            return new, (new, u * 2, new.sum())

        last, (states, doubled, sums) = lax.scan(step, jnp.zeros(width), xs, reverse=reverse)
        return last, READERS[name](states, i), READERS[name](doubled, i), sums

    assert stacked(rewritten(PARTS, fun, STEPS, 0)) == [(20,)]
    assert_agree(PARTS, fun, *[(STEPS, i) for i in (0, 7, -1, 19, 99)])


def test_the_last_state_is_the_final_carry():
    after = rewritten(PARTS, lambda xs: lax.scan(lambda u, x: (jnp.sin(u + x),) * 2, xs[0], xs)[1][-1], STEPS)
    (scan,) = find(after, "scan")
    assert len(scan.outvars) == 1 and count(after, "select_n") == count(after, "cond") == 0


def test_work_for_the_other_rows_is_skipped():
    def fun(xs, w):
        return lax.scan(lambda u, x: (jnp.sin(u + x), jnp.tanh(u @ w)), xs[0], xs)[1][::10]

    args = jax.ShapeDtypeStruct((100, 64, 256), np.float32), jax.ShapeDtypeStruct((256, 256), np.float32)
    (cond,) = find(explain(fun)(*args).after, "cond")
    assert sum(count(branch, "dot_general") for branch in cond.params["branches"]) == 1


def test_refusals():
    def run(xs, effect=lambda u: None):
        return lax.scan(lambda u, x: (effect(u), (u + x,) * 2)[1], xs[0], xs)[1]

    refusal(PARTS, lambda xs: ((ys := run(xs))[-1], ys.sum(0)), STEPS)
    refusal(PARTS, lambda xs: run(xs, lambda u: jax.debug.callback(id, u))[-1], STEPS)
