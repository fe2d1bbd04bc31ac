import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attending import BATCH, LENGTH, MASKS, WIDTH, attend, sampled
from helpers import assert_agree, find, normal, refusal, rewritten
from jax import lax

from jaxpasses import explain, ir
from jaxpasses.passes import DeriveKVCache

EAGER, LATE = DeriveKVCache(min_gain=0), {"differentiable": False}
X, W = normal(0, BATCH, LENGTH, WIDTH), normal(1, WIDTH, WIDTH) / 2


def keeps_its_results(jaxpr, *args):
    """Whether the cached loop passes its own tests, so that the original does not run."""
    *_, last = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "cond")

    def index(*args):
        values = ir.Values.entering(jaxpr, args)
        values.replay(jaxpr.eqns[: jaxpr.eqns.index(last)])
        return values[last.invars[0]]

    return bool(jax.jit(index)(*args))


def program(mask="causal", work="dense", form="two", loop="scan", step="next"):
    return lambda x, n: sampled(x, W, n, mask, "select", work, form, loop, step)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"form": "scanned", "loop": "counted", "step": "blended"},
        {"mask": "band", "work": "causal_convolution", "step": "sliced"},
        {"mask": "causal_and_keys", "work": "shift", "form": "dropout"},
        {"work": "linear_attention", "loop": "while"},
    ],
    ids=str,
)
def test_each_trip_computes_one_position(options):
    fun = program(**options)
    after = rewritten(EAGER, fun, X, 0, **LATE)
    assert any(ir.shape(exp.outvars[0])[-2:] == (1, LENGTH) for exp in find(after, "exp"))
    # With -1 a row sees nothing, or the loop starts out of range. With 2 it ends out of range, and with 5 it is empty.
    assert_agree(EAGER, fun, *((X, n) for n in (0, -1, 2, 5)), **LATE)
    assert keeps_its_results(after, X, 0)


def language_model(table, tokens):
    return attend(table[tokens], W, MASKS["causal"](0, 0) & (tokens != 0)[:, None]) @ table.T


def test_tokens_that_are_written_first_and_make_the_mask():
    def fun(table, tokens, key):
        def step(state):
            i, tokens, new = state
            tokens = tokens.at[:, i].set(new)
            logits = language_model(table, tokens)[jnp.arange(BATCH), i]
            return i + 1, tokens, jax.random.categorical(jax.random.fold_in(key, i), logits)

        return lax.while_loop(
            lambda state: (state[0] < LENGTH) & (state[2] != 6).any(), step, (1, tokens, tokens[:, 0])
        )

    args = normal(2, 7, WIDTH), np.pad(np.full((BATCH, 1), 3), [(0, 0), (0, LENGTH - 1)]), jax.random.key(0)
    assert keeps_its_results(rewritten(EAGER, fun, *args, **LATE), *args)
    assert_agree(EAGER, fun, args, **LATE)


def test_the_passes_for_caches_apply_to_the_new_one():
    def fun(w, x):
        def step(i, x):
            q, k, v = (x @ w).reshape(4, 1024, 3, 4, 64).transpose(2, 0, 1, 3, 4)
            return x.at[:, i].set(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)[:, i - 1])

        return lax.fori_loop(1, 1024, step, x)

    remarks = explain(fun)(*(jax.ShapeDtypeStruct(s, jnp.float32) for s in [(256, 768), (4, 1024, 256)])).remarks
    assert {"DeriveKVCache", "TransposeKVCache", "WindowAttention"} <= {r.pass_name for r in remarks if r.applied}


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"mask": "ahead"}, "exp at attending.py.* has a mask that looks ahead"),
        ({"mask": "keys"}, "exp at attending.py.* has a mask that looks ahead"),
        ({"work": "norm_of_positions"}, "reduce_sum at attending.py.* mixes the positions"),
        ({"work": "centred_convolution"}, "looks ahead"),
        ({"work": "next", "form": "one"}, "looks ahead"),
        ({"step": "earlier"}, "scatter at attending.py.* writes to a position that was read before"),
        ({"step": "same"}, "writes to a position that was read before"),
        ({"step": "changing"}, "mul at attending.py.* changes on every trip"),
    ],
    ids=str,
)
def test_a_proof_that_fails_names_the_line(options, reason):
    assert re.search(reason, refusal(EAGER, program(**options), X, 0, **LATE))


def test_refusals():
    assert "strict=True" in refusal(EAGER, program(), X, 0, strict=True, **LATE)
    assert "several devices" in refusal(EAGER, program(), X, 0, device_count=2, **LATE)

    def loop(use):
        def step(i, x):
            y = attend(x, W, MASKS["causal"](0, 0))
            return x.at[:, i].set(y[:, i - 1] + use(y, i))

        return lambda x: lax.fori_loop(1, LENGTH, step, x)

    assert "needs all of them" in refusal(EAGER, loop(lambda y, i: y.mean()), X, **LATE)
    assert "has an effect" in refusal(EAGER, loop(lambda y, i: jax.debug.print("{}", i) or 0), X, **LATE)
