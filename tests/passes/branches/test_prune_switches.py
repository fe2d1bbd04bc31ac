import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, count, find, mesh, refusal, rewritten
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxpasses.passes import PruneSwitches

PRUNE = PruneSwitches()
V = np.arange(4, dtype=np.float32)
INTS = [np.int32(n) for n in (-(2**31), -1, 0, 1, 2, 3, 4, 5, 200, 256, 2**31 - 1)]
FLOATS = [np.float32(f) for f in (-np.inf, -1, -0.0, 0, 1, 3, 3.5, np.inf, np.nan)]
PAIRS = [*itertools.product(INTS[1:7], FLOATS), *((n, np.float32(1)) for n in INTS)]


def nested(outer, inner):
    def fun(n, f):
        return lax.cond(outer(n, f), lambda: jnp.where(inner(n, f), jnp.sin(V + f), jnp.cos(V + f)), lambda: V + f)

    return fun


DECIDED = {
    "same": (lambda n, f: n > 3, lambda n, f: n > 3, True),
    "negated": (lambda n, f: n > 3, lambda n, f: ~(n > 3), False),
    "weaker": (lambda n, f: n > 3, lambda n, f: n > 1, True),
    "off_by_one": (lambda n, f: n > 3, lambda n, f: n >= 4, True),
    "mirrored": (lambda n, f: n > 3, lambda n, f: jnp.less(2, n), True),
    "contrary": (lambda n, f: n > 3, lambda n, f: n == 2, False),
    "equal": (lambda n, f: n == 2, lambda n, f: n < 3, True),
    "unequal": (lambda n, f: n != 2, lambda n, f: n == 2, False),
    "float_bound": (lambda n, f: n > 3, lambda n, f: n > 2.5, True),
    "converted": (lambda n, f: n > 3, lambda n, f: (n > 3).astype(jnp.float32) > 0.5, True),
    "one_minus": (lambda n, f: n > 3, lambda n, f: 1 - (n > 3).astype(jnp.int32), False),
    "clamped": (lambda n, f: n > 3, lambda n, f: jnp.clip(n, 0, 2) == 2, True),
    "broadcast": (lambda n, f: n > 3, lambda n, f: jnp.full(4, n) > 1, True),
    "conjunct": (lambda n, f: (n > 3) & (f > 0), lambda n, f: f > 0, True),
    "disjunct": (lambda n, f: n > 3, lambda n, f: (f > 0) | (n > 0), True),
    "neither": (lambda n, f: ~((n > 3) | (f > 0)), lambda n, f: f > 0, False),
    "masked": (lambda n, f: n > 3, lambda n, f: (f < V) & (n < 0), False),
    "recomputed": (lambda n, f: (V * f).sum() > n, lambda n, f: (V * f).sum() > n, True),
    "float_weaker": (lambda n, f: f > 3, lambda n, f: f >= 1, True),
    "float_not_nan": (lambda n, f: f > 3, lambda n, f: f <= 3, False),
    "nan_or_small": (lambda n, f: ~(f > 1), lambda n, f: f > 3, False),
    "two_variables": (lambda n, f: f < n, lambda n, f: n >= f, True),
    "small_sum": (lambda n, f: (n > 0) & (n < 5), lambda n, f: n + 1 > 1, True),
}

UNDECIDED = {
    "stronger": (lambda n, f: n > 1, lambda n, f: n > 3),
    "nan": (lambda n, f: ~(f > 3), lambda n, f: f <= 3),
    "nan_of_two": (lambda n, f: ~(f < n), lambda n, f: f >= n),
    "self_comparison": (lambda n, f: n > 3, lambda n, f: f == f),
    "overflow": (lambda n, f: n > 3, lambda n, f: n + 1 > 3),
    "narrowing": (lambda n, f: n > 3, lambda n, f: n.astype(jnp.int8) > 1),
    "unsigned": (lambda n, f: n < 3, lambda n, f: n.astype(jnp.uint32) < 5),
    "truncation": (lambda n, f: f > 0, lambda n, f: f.astype(jnp.int32) > 0),
    "rounding": (lambda n, f: n < 2**31 - 2, lambda n, f: n.astype(jnp.float32) < 2.0**31),
    "between_floats": (lambda n, f: f > 3, lambda n, f: f >= 4),
    "either": (lambda n, f: (n > 3) | (f > 0), lambda n, f: n > 3),
    "bitwise": (lambda n, f: n & 3 != 0, lambda n, f: n & 1 != 0),
    "bitwise_not": (lambda n, f: n > 3, lambda n, f: ~(n > 3).astype(jnp.int32) + n * 0 == f),
    "signed_zero": (lambda n, f: f == 0, lambda n, f: 1 / f > 0),
}


@pytest.mark.parametrize("name", DECIDED)
def test_resolves_what_the_branch_implies(name):
    outer, inner, outcome = DECIDED[name]
    after = rewritten(PRUNE, nested(outer, inner), *PAIRS[0])
    assert (count(after, "sin"), count(after, "cos")) == (outcome, not outcome)
    assert_agree(PRUNE, nested(outer, inner), *PAIRS)


@pytest.mark.parametrize("name", UNDECIDED)
def test_refuses_what_it_does_not_imply(name):
    refusal(PRUNE, nested(*UNDECIDED[name]), *PAIRS[0])


def test_the_false_branch_knows_the_negation():
    def fun(n, x):
        return lax.cond(n > 1, lambda: x, lambda: lax.cond(n > 3, jnp.sin, jnp.cos, x))

    after = rewritten(PRUNE, fun, INTS[0], V)
    assert (count(after, "cond"), count(after, "sin")) == (1, 0)
    assert_agree(PRUNE, fun, *((n, V) for n in INTS))


def test_combines_the_facts_of_several_branches():
    def fun(p, q, x):
        return lax.cond(p & q, lambda: x, lambda: lax.cond(p, lambda: jnp.where(q, jnp.sin(x), x), lambda: -x))

    assert count(rewritten(PRUNE, fun, True, True, V), "sin") == 0
    assert_agree(PRUNE, fun, *((p, q, V) for p in (True, False) for q in (True, False)))


def test_switch_knows_its_index_but_not_what_was_clamped():
    def fun(n, x):
        def arm(k):
            return lambda: jnp.where(n == k, x, jnp.sin(x)) + lax.switch(n, [jnp.exp, jnp.cos, jnp.tanh], x)

        return lax.switch(n, [arm(0), arm(1), arm(2)])

    after = rewritten(PRUNE, fun, INTS[0], V)
    (switch,) = find(after, "cond")
    assert [count(branch, "sin") for branch in switch.params["branches"]] == [1, 0, 1]
    assert_agree(PRUNE, fun, *((n, V) for n in INTS))


def test_drops_only_the_impossible_cases():
    def fun(n, x):
        def inner():
            picked = jnp.select([n == 0, n == 3], [jnp.exp(x), x], -x)
            return picked + lax.switch(n, [jnp.sin, jnp.cos, jnp.tanh], x)

        return lax.cond(n > 0, inner, lambda: x)

    after = rewritten(PRUNE, fun, INTS[0], V)
    assert [count(after, name) for name in ("exp", "sin", "cos", "tanh")] == [0, 0, 1, 1]
    assert_agree(PRUNE, fun, *((n, V) for n in INTS))


def test_a_raw_cond_sends_a_negative_index_to_its_last_branch():
    def fun(n, x):
        branch = jax.make_jaxpr(lambda n, x: jnp.where(n == 1, x, jnp.sin(x)))(n, x)
        return lax.cond_p.bind(n, n, x, branches=(branch, branch))

    assert_agree(PRUNE, fun, *((n, V) for n in INTS))


BODIES = {
    "jit": jax.jit,
    "sharded_jit": lambda f: jax.jit(f, out_shardings=jax.NamedSharding(mesh(), P())),
    "remat": jax.checkpoint,
    "scan": lambda f: lambda p, x: lax.scan(lambda x, _: (f(p, x), None), x, length=2)[0],
    "while": lambda f: lambda p, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(p, c[1])), (0, x))[1],
    "cond": lambda f: lambda p, x: lax.cond(x[1] > 0, f, lambda p, x: x, p, x),
    "shard_map": lambda f: jax.shard_map(f, mesh=mesh(), in_specs=(P(), P("i")), out_specs=P("i")),
}


@pytest.mark.parametrize("name", BODIES)
def test_reaches_into_bodies(name):
    inner = BODIES[name](lambda p, x: jnp.where(p, x + 1, jnp.sin(x)))

    def fun(p, x):
        return lax.cond(p, lambda: inner(p, x), lambda: x)

    assert count(rewritten(PRUNE, fun, True, V), "sin") == 0
    assert_agree(PRUNE, fun, (True, V), (False, V))


def test_a_shared_body_is_pruned_per_caller():
    shared = jax.checkpoint(lambda p, x: jnp.where(p, jnp.sin(x), jnp.cos(x)))

    def fun(p, x):
        return lax.cond(p, shared, shared, p, x) + shared(p, x)

    assert count(rewritten(PRUNE, fun, True, V), "select_n") == 1
    assert_agree(PRUNE, fun, (True, V), (False, V))


def test_refuses_a_predicate_that_a_loop_or_a_ref_changes():
    def carried(p, x):
        def body(carry, _):
            return (~carry[0], jnp.where(carry[0], carry[1], jnp.sin(carry[1]))), None

        return lax.cond(p, lambda: lax.scan(body, (p, x), length=3)[0][1], lambda: x)

    def stored(p, x):
        ref = jax.new_ref(p)

        def flip():
            ref[...] = False
            return jnp.where(ref[...], x, jnp.sin(x))

        return lax.cond(ref[...], flip, lambda: x)

    refusal(PRUNE, carried, True, V)
    refusal(PRUNE, stored, True, V)


@pytest.mark.parametrize(
    "fun",
    [
        lambda n, x: jnp.where(n > 3, jnp.where(n > 1, x, jnp.sin(x)), -x),
        lambda n, x: jnp.where(x > n, jnp.where(x > n, x, jnp.sin(x)), -x),
        lambda n, x: jnp.where((x > n)[:, None], x, jnp.where((~(x > n))[:, None], -x, jnp.sin(x))),
    ],
)
def test_selects_that_feed_selects(fun):
    after = rewritten(PRUNE, fun, INTS[0], V)
    assert (count(after, "select_n"), count(after, "sin")) == (1, 0)
    assert_agree(PRUNE, fun, *((n, V) for n in INTS))


def test_refuses_a_mask_that_moved():
    refusal(PRUNE, lambda m, x: jnp.where(m[:, None], jnp.where(m[None, :], x, jnp.sin(x)), -x), V > 1, V)
    refusal(PRUNE, lambda m, x: jnp.where(m, jnp.where(m, x, jnp.sin(x))[::-1], -x), V > 1, V)


def test_keeps_the_weak_type_of_what_it_replaces():
    def fun(p, x):
        return lax.cond(p, lambda: lax.select(p, 1.0, x), lambda: x)

    assert count(rewritten(PRUNE, fun, True, V[1]), "select_n") == 0


def test_keeps_the_effects_of_a_dropped_arm():
    def fun(p, x):
        checked = jax.pure_callback(np.sin, x, x)
        return lax.cond(p, lambda: jnp.where(p, x, checked), lambda: x)

    def printing(p, x):
        def inner():
            jax.debug.print("{}", y := jnp.sin(x))
            return jnp.where(p, x, y)

        return lax.cond(p, inner, lambda: x)

    assert "keeps a callback running" in refusal(PRUNE, fun, True, V)
    assert count(rewritten(PRUNE, printing, True, V), "debug_print") == 1
