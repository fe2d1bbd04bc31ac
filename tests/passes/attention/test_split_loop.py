"""`WindowAttention` on a decoding loop, for a GPU. The programs that it makes run here on the CPU."""

import functools

import decoders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import CACHE, LENGTH, READS, TOKENS, WRITES, generate
from helpers import assert_agree, assert_close, call, count, find, normal, rewritten, run_pass
from jax import lax

from jaxpasses import Context, explain, ir
from jaxpasses.passes import WindowAttention

WINDOW, GPU = WindowAttention(windows=[8, 32]), {"platform": "gpu", "differentiable": False}
FILLED = [normal(1, *CACHE), normal(2, *CACHE)]
AT = np.arange(LENGTH)


def lengths_read(jaxpr):
    return {ir.shape(exp.outvars[0])[-1] for exp in find(jaxpr, "exp")}


def check(fun, *inputs):
    after = rewritten(WINDOW, fun, *inputs[0], **GPU)
    assert count(after, "cond") == 0 and lengths_read(after) == {8, 32, LENGTH}
    assert_agree(WINDOW, fun, *inputs, **GPU)
    return after


def scanned(tokens, caches, start, step=decoders.step):
    def trip(carry, x):
        caches, position, last = carry
        caches, y = step(caches, x + jnp.tanh(last), position)
        return (caches, position + 1, y), y

    return lax.scan(trip, (caches, start, jnp.zeros_like(tokens[0])), tokens)


def until_done(tokens, caches, start):
    def trip(state):
        position, caches, outputs = state
        caches, y = decoders.step(caches, tokens[position % len(tokens)] + outputs[position - 1], position)
        return position + 1, caches, outputs.at[position].set(jnp.tanh(y))

    outputs = jnp.zeros((LENGTH, *tokens.shape[1:]))
    return lax.while_loop(lambda s: (s[0] < start + 37) & (s[2].max() < 2), trip, (start, caches, outputs))


@pytest.mark.parametrize("write, read", list(zip([*WRITES, "slice"], READS)))
def test_spellings(write, read):
    check(
        functools.partial(generate, step=functools.partial(decoders.step, write=WRITES[write], read=READS[read])),
        (TOKENS,),
    )


@pytest.mark.parametrize("fun, trips", [(scanned, 40), (scanned, 37), (until_done, 40)])
def test_any_start_and_any_length(fun, trips):
    check(fun, *((TOKENS[:trips], FILLED, start) for start in (0, 3, 8, 30, 80, 120, -2)))


def through_views(cache, x, i):
    return WRITES["slice"](cache[None][0], x, i).reshape(-1).reshape(CACHE)


@pytest.mark.parametrize("write", [WRITES["slice"], WRITES["scatter"], through_views])
def test_a_block_of_trips_has_a_known_length_and_no_select_of_a_cache(write):
    fun = functools.partial(scanned, step=functools.partial(decoders.step, write=write))
    after = rewritten(WINDOW, fun, TOKENS, FILLED, 0, **GPU)
    assert [scan.params["length"] for scan in find(after, "scan")] == [5, 5, 5]
    assert CACHE not in [ir.shape(select.outvars[0]) for select in find(after, "select_n")]


def test_the_rest_of_the_cache_is_not_read():
    spoiled = [FILLED[0], np.where((AT >= 32)[:, None, None], np.nan, FILLED[1])]
    *_, outputs = call(rewritten(WINDOW, scanned, TOKENS[:24], spoiled, 0, **GPU), TOKENS[:24], *spoiled, 0)
    assert_close(outputs, jax.jit(scanned)(TOKENS[:24], FILLED, 0)[1])


def two_layers(caches, x, i, write):
    """The second cache is written with what the first attention gives."""
    read = functools.partial(decoders.einsums, weigh=lambda s, shown: jax.nn.softmax(jnp.where(shown, s, -1e9)))
    first = write(caches[0], jnp.ones_like(x), i)
    y = read(x, first, first + AT[:, None, None] / 99, i >= AT)
    second = write(caches[1], y, i)
    return [first, second], read(y, second, second, i >= AT)


@pytest.mark.parametrize(
    "write",
    [
        WRITES["slice"],
        lambda cache, x, i: cache.at[:, i].add(x),
        lambda cache, x, i: cache.at[:, i].set(x + cache[:, i]),
        lambda cache, x, i: cache.at[:, jnp.where(x.max() > 1.3, LENGTH - 1, i)].set(x),
    ],
    ids=["overwrites", "adds", "reads the old value", "place depends on the attention"],
)
def test_a_trip_whose_scores_are_as_low_as_the_mask_is_made_again(write):
    fun = functools.partial(scanned, step=functools.partial(two_layers, write=write))
    caches = [np.zeros(CACHE, np.float32), FILLED[1]]
    odd = [np.where((np.arange(40) == trip)[:, None, None, None], np.float32(-1e11), TOKENS) for trip in (0, 2, 17)]
    check(fun, *((tokens, caches, 0) for tokens in (TOKENS, *odd)))


def test_a_buffer_that_the_loop_tests_is_held_back():
    def fun(tokens, cache):
        def trip(state):
            i, cache, log = state
            cache = cache.at[:, i].set(1)
            weigh = lambda s, shown: jax.nn.softmax(jnp.where(shown, s, -1e9))  # noqa: E731
            y = decoders.einsums(tokens[i], cache, cache + AT[:, None, None], i >= AT, weigh)
            return i + 1, cache, log.at[i].set(y.mean())

        return lax.while_loop(lambda s: (s[0] < 20) & (s[2].max() < 3), trip, (0, cache, jnp.zeros(40)))

    check(fun, (np.full_like(TOKENS, -1e11), FILLED[0]), (TOKENS, FILLED[0]))


def test_positions_that_depend_on_data_are_tested_on_every_trip():
    def fun(tokens):
        def trip(carry, x):
            caches, y = decoders.step(carry[0], x, carry[1])
            return (caches, carry[1] + 1 + (y.sum() > 0)), y

        return lax.scan(trip, (FILLED, 0), tokens)

    assert [scan.params["length"] for scan in find(check(fun, (TOKENS,)), "scan")] == [1, 1, 5]


def test_a_row_that_sees_nothing_and_a_reversed_scan():
    def fun(tokens, valid):
        def trip(_, x):
            return None, decoders.einsums(x[0], *FILLED, (x[1] >= AT) & valid[:, None, None])

        return lax.scan(trip, None, (tokens, jnp.arange(40)[::-1]), reverse=True)[1]

    check(fun, (TOKENS, np.array([True, True])), (TOKENS, np.array([True, False])))


def test_the_pass_alone_keeps_the_gradient():
    jaxpr = jax.make_jaxpr(lambda tokens: generate(tokens)[1].sum())(TOKENS)
    after = WINDOW(jaxpr, Context("gpu"))
    assert after is not jaxpr
    assert_close(*(jax.jit(jax.grad(lambda x, j=j: ir.evaluate(j, [x])[0]))(TOKENS) for j in (after, jaxpr)))


def printing(caches, x, i):
    jax.debug.callback(lambda i: None, i)
    return decoders.step(caches, x, i)


def iterating(caches, x, i):
    caches, y = decoders.step(caches, x, i)
    return caches, lax.while_loop(lambda y: ~(y.max() < 1), lambda y: y / 2, y)


@pytest.mark.parametrize("step", [printing, iterating])
def test_a_loop_that_may_not_repeat_a_trip_gets_a_branch_instead(step):
    _, after, _ = run_pass(WINDOW, functools.partial(generate, step=step), TOKENS, **GPU)
    assert count(after, "scan") == 1 and count(after, "cond") == 2


def test_strict_reads_the_whole_cache():
    before, after, remarks = run_pass(WINDOW, generate, TOKENS, strict=True, **GPU)
    assert after is before and all("strict=True" in remark.message for remark in remarks) and remarks


def large(tokens, caches):
    return explain(lambda *args: scanned(*args)[1], platform="gpu")(
        jax.ShapeDtypeStruct((tokens, 16, 8, 64), np.float32),
        [jax.ShapeDtypeStruct((16, caches, 8, 64), np.float32)] * 2,
        0,
    )


def test_the_default_passes_leave_a_large_decoder_without_a_branch():
    report = large(256, 16384)
    assert count(report.after, "cond") == 0 and len(lengths_read(report.after)) > 2


def test_a_small_decoder_is_told_why_it_is_left_alone():
    missed = {remark.pass_name: remark.message for remark in large(16, 256).remarks if not remark.applied}
    assert "too cheap" in missed["WindowAttention"] and "XLA chooses the layouts" in missed["TransposeKVCache"]


def test_a_loop_that_can_end_early_does():
    def fun(tokens, caches):
        def trip(carry, x):
            caches, y = decoders.step(carry[0], x, carry[1])
            done, last = carry[2:]
            return (caches, carry[1] + 1, done | (y.sum() > 0), jnp.where(done, last, y)), None

        return lax.scan(trip, (caches, 0, False, tokens[0]), tokens)[0][3]

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(256, 16, 8, 64), (16, 16384, 8, 64)]]
    remarks = explain(fun, platform="gpu")(shapes[0], shapes[1:] * 2).remarks
    assert any(remark.applied and remark.pass_name == "ExitEarly" for remark in remarks)
