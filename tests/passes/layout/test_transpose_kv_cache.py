import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import BATCH, CACHE, DIM, HEADS, LENGTH, READS, TOKENS, WRITES, einsums, generate, step
from helpers import assert_agree, assert_close, find, mesh, normal, refusal, rewritten
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, ir, optimize
from jaxpasses.passes import TransposeKVCache
from jaxpasses.targets.model import releases
from jaxpasses.testing import assert_equivalent

PASS = TransposeKVCache()
SIZE = np.prod(CACHE)
BHSD = (BATCH, HEADS, LENGTH, DIM)


def loops(jaxpr):
    return find(jaxpr, "scan") + find(jaxpr, "while")


def carried(jaxpr, size=SIZE):
    """The shapes of the large carries."""
    return {
        ir.shape(carry.start)
        for loop in loops(jaxpr)
        for carry in ir.Loop(loop).carries
        if ir.size(carry.start) >= size
    }


def large_transposes(jaxpr):
    return [eqn for eqn in find(jaxpr, "transpose") if ir.size(eqn.outvars[0]) >= SIZE]


def check(fun, *args, shapes=(BHSD,)):
    """Alone and in the default pipeline."""
    for after in (rewritten(PASS, fun, *args), explain(optimize(fun, verify=True))(*args).after):
        assert carried(after) == set(shapes)
        assert not [eqn for loop in loops(after) for body in ir.bodies(loop) for eqn in large_transposes(body.jaxpr)]
    assert_agree(PASS, fun, args)
    assert_equivalent(fun, *args)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("write", "read"), [*((w, "einsums") for w in WRITES), *(("slice", r) for r in list(READS)[1:])]
)
def test_spellings(write, read):
    def fun(tokens):
        return generate(tokens, functools.partial(step, write=WRITES[write], read=READS[read]))

    if "heads" in read:  # alone, the pass would have to transpose the repeated heads
        assert carried(explain(optimize(fun, verify=True))(TOKENS).after) == {BHSD}
        assert_equivalent(fun, TOKENS)
    else:
        check(fun, TOKENS)


@pytest.mark.parametrize("order", ["".join(p) for p in itertools.permutations("bshd")][1::3])
def test_any_order_can_be_asked_for_and_a_second_run_changes_nothing(order):
    chosen = TransposeKVCache(order=order)
    after = rewritten(chosen, generate, TOKENS, platform="gpu")
    assert carried(after) == {tuple(CACHE["bshd".index(letter)] for letter in order)}
    assert_agree(chosen, generate, (TOKENS,))
    refusal(chosen, lambda tokens: ir.evaluate(after, [tokens]), TOKENS)


def test_allocation_and_prefill_follow_with_no_transpose_of_the_cache():
    def fun(tokens, stop):
        prompt = tokens[:5].swapaxes(0, 1)
        caches = [jnp.zeros(CACHE).at[:, :5].set(prompt), lax.dynamic_update_slice(jnp.zeros(CACHE), prompt, (0,) * 4)]
        first = einsums(tokens[0], *caches, jnp.arange(LENGTH) < 5)

        def body(state):
            i, caches, x = state
            return i + 1, *lax.cond(i % 7 > 0, jax.jit(step), lambda caches, x, i: (caches, -x), caches, x, i)

        return lax.while_loop(lambda state: state[0] < stop, body, (5, caches, first))[2]

    check(fun, TOKENS, 20)
    assert not large_transposes(rewritten(PASS, fun, TOKENS, 20))


def test_a_fresh_allocation_in_a_while_loop():
    def fun(x, stop):
        return lax.fori_loop(0, stop, lambda i, state: step(*state, i), ([jnp.zeros(CACHE)] * 2, x))[1]

    check(fun, TOKENS[0], 20)


def test_callers_see_their_own_shapes():
    check(lambda tokens, caches: generate(tokens, caches=caches), TOKENS, [normal(1, *CACHE), normal(2, *CACHE)])


def test_nested_loops():
    def fun(tokens):
        turns = tokens.reshape(4, 10, *tokens.shape[1:])
        return lax.scan(lambda caches, turn: generate(turn, caches=caches), [jnp.zeros(CACHE)] * 2, turns)[1]

    check(fun, TOKENS)


def test_beam_search():
    def beam_step(caches, x, i):
        flat, y = step([cache.reshape(CACHE) for cache in caches], x, i)
        parents = jnp.argsort(y.sum((1, 2)))[None]
        return [cache.reshape(1, *CACHE)[jnp.zeros((1, 1), int), parents] for cache in flat], y

    check(lambda tokens: generate(tokens, beam_step, [jnp.zeros((1, *CACHE))] * 2)[1], TOKENS)


def test_a_gather_with_an_index_for_every_element():
    def beam_step(caches, x, i):
        caches, y = step(caches, x, i)
        parents = jnp.broadcast_to(jnp.argsort(y.sum((1, 2)))[:, None, None, None], CACHE)
        return [jnp.take_along_axis(cache, parents, 0) for cache in caches], y

    assert_equivalent(lambda tokens: generate(tokens, beam_step)[1], TOKENS)


def test_a_batch_of_one_loses_its_axis():
    def fun(tokens):
        return generate(tokens[:, :1])[1]

    assert carried(rewritten(PASS, fun, TOKENS), SIZE // 2) == {BHSD[1:]}
    assert_equivalent(fun, TOKENS)


def test_bfloat16_and_vmap():
    order = CACHE if releases.slows_short_rows_of_bfloat16() else BHSD
    assert carried(explain(generate)(TOKENS.astype(jnp.bfloat16)).after) == {order}
    assert_equivalent(generate, TOKENS.astype(jnp.bfloat16))
    check(jax.vmap(generate), np.stack([TOKENS, -TOKENS, 2 * TOKENS]), shapes=[(3, *BHSD)])


def test_derivatives_of_the_result():
    after = rewritten(PASS, lambda tokens: generate(tokens)[1].sum(), TOKENS)
    assert_close(*(jax.grad(f)(TOKENS) for f in (lambda x: ir.evaluate(after, [x])[0], lambda x: generate(x)[1].sum())))


def test_inside_shard_map():
    fun = jax.shard_map(
        lambda x: generate(x)[1], mesh=mesh(shape=(2,)), in_specs=P(None, "i"), out_specs=P(None, "i"), check_vma=False
    )
    assert carried(explain(optimize(fun, verify=True))(TOKENS).after, SIZE // 2) == {BHSD[1:]}
    assert_equivalent(fun, TOKENS)


@pytest.mark.parametrize(
    ("use", "name"),
    [(lambda k: jnp.cumsum(k, 1)[:, -1], "cumsum"), (lambda k: k.reshape(-1, DIM)[::200].sum(), "reshape")],
)
def test_one_use_that_cannot_follow_leaves_that_cache_alone(use, name):
    def odd_step(caches, x, i):
        caches, y = step(caches, x, i)
        return caches, y + use(caches[0])

    def fun(tokens):
        return generate(tokens, odd_step)[1]

    assert carried(rewritten(PASS, fun, TOKENS)) == {CACHE, BHSD}
    assert f"because {name} at" in str(explain(fun)(TOKENS))
    assert_equivalent(fun, TOKENS)


def test_refusals():
    caches = [jnp.zeros(CACHE)] * 2
    refusal(PASS, step, caches, TOKENS[0], 3)
    refusal(PASS, generate, TOKENS, platform="tpu")
    refusal(PASS, generate, TOKENS[:2])
    refusal(PASS, lambda xs: generate(xs, functools.partial(step, read=lambda q, k, v, _: (k + v).sum(1))), TOKENS)
    with pytest.raises(ValueError, match="must arrange the letters"):
        TransposeKVCache(order="bhs")
    assert TransposeKVCache(order=["b", "h", "s", "d"]) == TransposeKVCache(order="b, h, s, d")


def test_one_step_per_call_writes_the_donated_cache_in_place():
    caches = [jnp.zeros((8, 1024, 8, 64))] * 2
    compiled = optimize(step, donate_argnums=0, verify=True).lower(caches, jnp.zeros((8, 8, 64)), 3).compile()
    entry = compiled.as_text().partition("ENTRY")[2]
    assert "conditional(" in entry
    assert not [line for line in entry.splitlines() if "1024" in line.partition("(")[0] and " copy(" in line]


@pytest.mark.parametrize("layers", ["one", "stacked"])
@pytest.mark.parametrize(
    "write",
    [
        lambda cache, x, i: lax.dynamic_update_slice(cache, x[:, None], (0, i, 0)),
        lambda cache, x, i: cache.at[jnp.arange(BATCH), i + jnp.arange(BATCH)].set(x),
    ],
)
def test_merged_heads(write, layers):
    def layer(x, cache, i):
        cache = write(cache, x.reshape(BATCH, -1), i)
        return einsums(x, cache.reshape(CACHE), cache.reshape(CACHE), jnp.arange(LENGTH) <= i), cache

    def one_token(cache, x, i):
        return (layer(x, cache, i) if layers == "one" else lax.scan(lambda x, c: layer(x, c, i), x, cache))[::-1]

    def fun(tokens, cache):
        return lax.scan(lambda cache, x: one_token(cache, *x), cache, (tokens, jnp.arange(len(tokens))))

    stack = () if layers == "one" else (2,)
    args = TOKENS, normal(1, *stack, BATCH, LENGTH, HEADS * DIM)
    assert carried(rewritten(PASS, fun, *args)) == {(*stack, *BHSD)}
    assert_agree(PASS, fun, args)
