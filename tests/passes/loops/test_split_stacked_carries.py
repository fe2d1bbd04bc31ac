import jax.numpy as jnp
import numpy as np
import pytest
from decoders import CACHE, TOKENS, WRITES, einsums, step
from helpers import assert_agree, find, normal, refusal, rewritten
from jax import lax

from jaxpasses import explain, ir, optimize
from jaxpasses.passes import SplitStackedCarries
from jaxpasses.testing import assert_equivalent

SPLIT = SplitStackedCarries()
LAYERS = 3
STACK = normal(1, LAYERS, 2, *CACHE)
XS = TOKENS[:6]


def restacked(join):
    def layers(cache, x, i):
        new = []
        for layer in range(LAYERS):
            pair, x = step([cache[layer, 0], cache[layer][1]], x, i)
            new.append(join(pair))
        return join(new), x

    return layers


def by_unstack(cache, x, i):
    new = []
    for layer in jnp.unstack(cache):
        pair, x = step([piece[0] for piece in jnp.split(layer, 2)], x, i)
        new.append(jnp.stack(pair))
    return jnp.stack(new), x


def by_setting(cache, x, i):
    for layer in range(LAYERS):
        pair, x = step(list(cache[layer]), x, i)
        cache = cache.at[layer].set(jnp.stack(pair))
    return cache, x


def by_small_writes(cache, x, i):
    for layer in range(LAYERS):
        cache = cache.at[layer, 0, :, i].set(x)
        cache = lax.dynamic_update_slice(cache, -x[None, None, :, None], (layer, 1, 0, i, 0, 0))
        x = einsums(x, cache[layer, 0], cache[layer, 1], jnp.arange(CACHE[1]) <= i)
    return cache, x


SPELLINGS = {
    "stack": restacked(jnp.stack),
    "concatenate": restacked(lambda parts: jnp.concatenate([part[None] for part in parts])),
    "unstack": by_unstack,
    "set": by_setting,
    "small_writes": by_small_writes,
}


def scanned(layers):
    return lambda cache, xs: lax.scan(lambda cache, x: layers(cache, *x), cache, (xs, jnp.arange(len(xs))))


def carries(loop):
    return [ir.shape(carry.start) for carry in ir.Loop(loop).carries if ir.size(carry.start) >= np.prod(CACHE)]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_restacked_carry_becomes_its_pieces(name):
    fun = scanned(SPELLINGS[name])
    (loop,) = find(rewritten(SPLIT, fun, STACK, XS), "scan")
    assert carries(loop) == [CACHE] * 2 * LAYERS
    assert_agree(SPLIT, fun, (STACK, XS))
    assert_equivalent(fun, STACK, XS)


def test_a_while_loop_whose_test_reads_a_piece():
    def fun(cache, x):
        def body(state):
            return state[0] + 1, *SPELLINGS["stack"](*state[1:], state[0])

        return lax.while_loop(lambda state: (state[0] < 5) & (state[1][1, 0].max() > 0), body, (0, cache, x))

    (loop,) = find(rewritten(SPLIT, fun, STACK, XS[0]), "while")
    assert carries(loop) == [CACHE] * 2 * LAYERS
    assert_agree(SPLIT, fun, (STACK, XS[0]))


def test_pieces_that_change_places():
    def fun(a):
        return lax.fori_loop(0, 3, lambda _, a: jnp.stack([a[:, 1], a[:, 0] + a[:, 1]], 1), a)

    rewritten(SPLIT, fun, STACK)
    assert_agree(SPLIT, fun, (STACK,))


@pytest.mark.parametrize(("use", "name"), [(lambda a, i: a.sum(0), "reduce_sum"), (lambda a, i: a[i], "dynamic_slice")])
def test_refuses_a_carry_that_is_also_used_whole(use, name):
    def fun(a):
        return lax.fori_loop(0, 3, lambda i, a: jnp.stack([a[1], use(a, i)]), a)

    assert f"because {name} at" in refusal(SPLIT, fun, STACK[0])


def test_refuses_tiny_pieces_and_a_stack_that_is_also_a_result():
    refusal(SPLIT, lambda a: lax.fori_loop(0, 3, lambda _, a: jnp.stack([a[1], a[0]]), a), XS[:2])
    refusal(SPLIT, lambda a: lax.scan(lambda a, _: (jnp.stack([a[1], a[0]]), a), a, length=2), STACK[0])


def over_layers(write, reverse=False):
    def layers(caches, x, i):
        def layer(x, pair):
            return step(pair, x, i, WRITES[write])[::-1]

        return lax.scan(layer, x, caches, reverse=reverse)[::-1]

    return layers


@pytest.mark.parametrize(("write", "reverse"), [*((name, False) for name in WRITES), ("slice", True)])
def test_a_cache_scanned_over_layers_becomes_a_carry(write, reverse):
    fun, args = over_layers(write, reverse), ([STACK[:, 0], STACK[:, 1]], XS[0], 7)
    (loop,) = find(rewritten(SPLIT, fun, *args), "scan")
    assert carries(loop) == [(LAYERS, *CACHE)] * 2 and len(loop.outvars) == 3
    assert_agree(SPLIT, fun, args, (*args[:2], 999))


def test_scanned_layers_are_transposed_in_a_token_loop_but_never_per_call():
    caches, layers = [STACK[:, 0], STACK[:, 1]], over_layers("slice")
    assert "TransposeKVCache" not in str(explain(layers)(caches, XS[0], 7))
    after = explain(optimize(scanned(layers), verify=True))(caches, XS).after
    assert {shape for loop in find(after, "scan") for shape in carries(loop)} == {(LAYERS, 2, 4, 128, 16)}
    assert_equivalent(scanned(layers), caches, XS)


def test_refuses_results_that_are_not_a_small_change_of_an_input():
    refusal(SPLIT, lambda a: lax.scan(lambda _, x: (None, (x * 2).at[0, 0].set(1.0)), None, a)[1], STACK[:, 0])
    refusal(SPLIT, lambda a: lax.scan(lambda _, x: (None, x.at[0].set(x[1])), None, a)[1], STACK[:, 0])


def test_an_unsigned_start_is_clamped_as_before():
    def fun(stack, start):
        return lax.scan(lambda _, x: (None, lax.dynamic_update_slice(x, jnp.ones(1), [start])), None, stack)[1]

    rewritten(SPLIT, fun, STACK.reshape(LAYERS, -1), np.uint32(0))
    assert_agree(SPLIT, fun, (STACK.reshape(LAYERS, -1), np.uint32(2**32 - 1)))
