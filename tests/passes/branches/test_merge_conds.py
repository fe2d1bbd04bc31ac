import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import W, X, assert_agree, call, count, find, names, per_branch, refusal, rewritten, run_pass, tower
from jax import lax
from jax.experimental import io_callback

from jaxpasses import ir
from jaxpasses.passes import MergeConds

MERGE = MergeConds()
INPUTS = [(np.int32(n), X) for n in (-1, 0, 1, 2, 3)]


def first(n, x):
    return lax.cond(n > 0, jnp.sin, jnp.cos, x)


def three(n, x):
    return lax.switch(n, [jnp.sin, jnp.cos, jnp.tanh], x)


MERGEABLE = {
    "siblings": lambda n, x: (first(n, x), first(n, -x)),
    "chained": lambda n, x: first(n, first(n, first(n, x))),
    "negated": lambda n, x: lax.cond(~(n > 0), jnp.exp, jnp.tanh, first(n, x)),
    "respelled": lambda n, x: lax.cond(n < 1, jnp.exp, jnp.tanh, first(n, x)),
    "switches": lambda n, x: three(n, three(n, x)),
    "cheap_between": lambda n, x: (y := first(n, x) * 2 + 1, first(n, y - y.mean())),
    "unrelated_loop": lambda n, x: (first(n, x), first(n, lax.fori_loop(0, 3, lambda _, y: y @ W, x))),
    "user_between": lambda n, x: (first(n, x) @ W, first(n, -x)),
}


@pytest.mark.parametrize("name", MERGEABLE)
def test_merges(name):
    before, after, _ = run_pass(MERGE, MERGEABLE[name], *INPUTS[0])
    assert count(after, "cond") == 1 and count(after, "dot_general") == count(before, "dot_general")
    assert_agree(MERGE, MERGEABLE[name], *INPUTS)


def test_refuses_other_predicates():
    refusal(MERGE, lambda n, x: first(n, lax.cond(n > 1, jnp.sin, jnp.cos, x)), *INPUTS[0])
    refusal(MERGE, lambda n, x: lax.switch(n, [jnp.sin, jnp.cos], three(n, x)), *INPUTS[0])
    refusal(MERGE, lambda f, x: lax.cond(f <= 0, jnp.exp, jnp.tanh, first(f, x)), np.float32("nan"), X)


def test_refuses_to_repeat_dear_or_long_work():
    def long(n, x):
        x = first(n, x)
        for _ in range(40):
            x = x * 2 + 1
        return first(n, x)

    assert "dot_general" in refusal(MERGE, lambda n, x: first(n, first(n, x) @ W), *INPUTS[0])
    assert "too much work to repeat" in refusal(MERGE, long, *INPUTS[0])
    assert count(rewritten(MergeConds(max_copies=80), long, *INPUTS[0]), "cond") == 1


def test_code_grows_by_a_bounded_amount():
    def fun(n, x):
        for _ in range(100):
            x = three(n, x) * 2 + 1
        return x

    before, after, _ = run_pass(MERGE, fun, *INPUTS[0])
    assert 1 < count(after, "cond") < 10
    assert len(list(ir.walk(after))) <= len(list(ir.walk(before))) + 64 * count(after, "cond")


def test_effects_in_branches_merge_in_order_but_never_across_another():
    log = []

    def say(word):
        io_callback(lambda: log.append(word), None, ordered=True)

    def fun(n, *, interrupt):
        lax.cond(n > 0, lambda: say("a"), lambda: say("b"))
        if interrupt:
            say("between")
        lax.cond(n <= 0, lambda: say("c"), lambda: say("d"))

    after = rewritten(MERGE, lambda n: fun(n, interrupt=False), 0)
    call(after, 1), call(after, 0)
    assert count(after, "cond") == 1 and log == ["a", "d", "b", "c"]
    assert "must keep its place" in refusal(MERGE, lambda n: fun(n, interrupt=True), 0)


def test_a_read_stays_between_two_writes():
    def fun(n):
        ref = jax.new_ref(0)
        lax.cond(n > 0, lambda: ref.set(1), lambda: ref.set(2))
        seen = ref[...]
        lax.cond(n > 0, lambda: ref.set(3), lambda: ref.set(4))
        return seen, ref[...]

    assert "get" in refusal(MERGE, fun, 0)


def test_a_write_is_put_off_until_the_merged_read():
    def fun(n):
        ref = jax.new_ref(n)
        seen = lax.cond(n > 0, lambda: ref[...], lambda: -ref[...])
        ref[...] = 7
        return seen, lax.cond(n > 0, lambda: n + 1, lambda: n - 1), ref[...]

    after = rewritten(MERGE, fun, 3)
    assert count(after, "cond") == 1 and call(after, 3) == [3, 4, 7]


SINKABLE = {
    "one_cond": lambda n, x: lax.cond(n > 0, lambda y: y, lambda y: x, tower(x)),
    "shared": lambda n, x: (y := tower(x), (lax.cond(n > 0, lambda: y, lambda: x), lax.cond(n <= 0, x.sum, y.sum)))[1],
    "with_select": lambda n, x: (y := tower(x), (lax.cond(n > 0, lambda: y, lambda: x), jnp.where(n > 0, y, 0)))[1],
    "switch": lambda n, x: lax.switch(n, [lambda y: x, lambda y: y, lambda y: -x], tower(x)),
}


@pytest.mark.parametrize("name", SINKABLE)
def test_sinks_work_into_the_branch_that_uses_it(name):
    after = rewritten(MERGE, SINKABLE[name], *INPUTS[0])
    (cond,) = find(after, "cond")
    assert per_branch(cond, "dot_general")[1] == count(after, "dot_general") == 4
    assert_agree(MERGE, SINKABLE[name], *INPUTS)


def test_refuses_to_sink_what_is_needed_anyway():
    def looping(flags, x):
        return lax.scan(lambda y, p: (lax.cond(p, lambda z: z, lambda z: y, tower(x)), None), x, flags)[0]

    refusal(MERGE, lambda n, x: (y := tower(x), lax.cond(n > 0, lambda: y, lambda: x)), *INPUTS[0])
    refusal(MERGE, lambda n, x: first(n, tower(x)), *INPUTS[0])
    refusal(MERGE, lambda n, x: lax.cond(n > 0, lambda y: y, lambda y: x, jax.pure_callback(np.sin, x, x)), *INPUTS[0])
    refusal(MERGE, looping, X[0] > 0, X)


def test_lifts_results_that_are_alike():
    def fun(n, x):
        def branch(finish):
            return lambda: (y := tower(x), finish(y), jnp.zeros(3), 1.5)

        return lax.cond(n > 0, branch(jnp.sin), branch(jnp.cos))

    after = rewritten(MERGE, fun, *INPUTS[0])
    (cond,) = find(after, "cond")
    assert len(cond.outvars) == 1 and names(after).count("dot_general") == count(after, "dot_general") == 4
    assert_agree(MERGE, fun, *INPUTS)


def test_refuses_to_lift_what_only_looks_alike():
    def reading(n):
        ref = jax.new_ref(n)
        return lax.cond(n > 0, lambda: (ref.set(9), ref[...])[1], lambda: ref[...])

    refusal(MERGE, reading, 0)
    refusal(MERGE, lambda n, x: lax.cond(n > 0, lambda: x * 0.0, lambda: x * -0.0), *INPUTS[0])
    refusal(MERGE, lambda n, x: lax.cond(n > 0, lambda: x - x.T, lambda: x.T - x), 0, W)


LOOPS = {
    "scan": lambda step, x: lax.scan(lambda x, _: (step(x), x), x, length=3),
    "empty_scan": lambda step, x: lax.scan(lambda x, _: (step(x), x), x, length=0),
    "while": lambda step, x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, x)),
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("choose", [first, three])
def test_moves_an_invariant_cond_out_of_its_loop(loop, choose):
    def fun(n, x):
        return LOOPS[loop](lambda x: choose(n, x + 1), x[0])

    if count(jax.make_jaxpr(fun)(*INPUTS[0]), "cond"):
        after = rewritten(MERGE, fun, *INPUTS[0])
        assert names(after).count("cond") == count(after, "cond") == 1
    assert_agree(MERGE, fun, *INPUTS)


def test_leaves_a_cond_in_its_loop():
    refusal(MERGE, lambda n, x: LOOPS["scan"](lambda x: first(x[0] * n, x), x[0]), *INPUTS[0])
    refusal(MERGE, lambda n, x: LOOPS["scan"](lambda x: first(n, tower(x)), x), *INPUTS[0])


def test_rejects_a_wrong_option():
    with pytest.raises(ValueError, match="max_copies must be a whole number"):
        MergeConds(max_copies=1.5)


def test_a_result_whose_derivative_differs_is_lifted_only_when_none_can_follow():
    def fun(n, x):
        return lax.cond(n > 0, jnp.exp, lambda x: jnp.exp(lax.stop_gradient(x)), x)

    refusal(MERGE, fun, *INPUTS[0])
    assert count(rewritten(MERGE, fun, *INPUTS[0], differentiable=False), "cond") == 0
