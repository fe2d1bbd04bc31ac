import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoders import BATCH, CACHE, HEADS, LENGTH, LOWEST, READS, TOKENS, einsums, weigh
from helpers import assert_agree, assert_close, count, find, names, normal, refusal, rewritten

from jaxpasses import explain, ir, optimize
from jaxpasses.passes import WindowAttention

WINDOW = WindowAttention(windows=[8, 32])
Q, K, V = TOKENS[0], normal(1, *CACHE), normal(2, *CACHE)
AT = np.arange(LENGTH)
SHARED = {
    **{f"prefix_{n}": n > AT for n in (0, 1, 8, 9, 32, 33, LENGTH)},
    "left_padding": (AT >= 50) & (AT < 56),
    "the_end": AT > 120,
    "ring": (AT < 3) | (AT > 124),
    "holes": (AT % 2 == 0) & (AT < 20),
}
PER_ROW = [
    np.stack(rows)[:, None] for rows in [(AT < 3, AT < 7), (AT < 3, AT < 0), (AT < 3, AT > 99), (AT == 4, AT == 30)]
]

SOFTMAXES = {
    "lowest": weigh,
    "minus_infinity": lambda s, m: jax.nn.softmax(jnp.where(m, s, -jnp.inf)),
    "hidden_flags": lambda s, m: jax.nn.softmax(jnp.where(~m, -1e9, s)),
    "through_floats": lambda s, m: weigh(s, m.astype(jnp.float32) != 0),
    "bias": lambda s, m: jax.nn.softmax(s + jnp.where(m, 0, LOWEST)),
    "bias_first": lambda s, m: jax.nn.softmax((1 - m.astype(s.dtype)) * LOWEST + s),
    "logarithm": lambda s, m: jax.nn.softmax(s + jnp.log(m.astype(s.dtype))),
    "subtracted": lambda s, m: jax.nn.softmax(s - (-LOWEST) * (1 - m)),
    "scaled_afterwards": lambda s, m: jax.nn.softmax(jnp.where(m, s, -1e30) * 0.5 + AT / 9),
    "before_and_after": lambda s, m: jax.nn.softmax(s + (1 - m) * LOWEST) * m,
    "finite_bias_on_capped_scores": lambda s, m: jax.nn.softmax(30 * jnp.tanh(s / 30) + (1 - m) * -1e9),
    "where_argument": lambda s, m: jax.nn.softmax(s, where=m),
    "two_masks": lambda s, m: jax.nn.softmax(jnp.where(m, s, -1e9) + jnp.where(AT < 2, -1e9, 0)),
    "in_float32": lambda s, m: weigh(s.astype(jnp.bfloat16).astype(s.dtype), m),
    "by_hand": lambda s, m: (
        (e := jnp.exp((s := jnp.where(m, s, -1e9)) - s.max(-1, keepdims=True))) / e.sum(-1)[..., None]
    ),
}


def check(fun, inputs, **options):
    after = rewritten(WINDOW, fun, *inputs[0], differentiable=False, **options)
    switch, _ = find(after, "cond")
    assert "dot_general" not in names(after)
    for branch, size in zip(switch.params["branches"], (8, 32)):
        assert all(LENGTH not in ir.shape(atom) for dot in find(branch, "dot_general") for atom in dot.invars)
        assert any(size in ir.shape(dot.outvars[0]) for dot in find(branch, "dot_general"))
    assert_agree(WINDOW, fun, *inputs, differentiable=False)
    return after


@pytest.mark.sweep
@pytest.mark.parametrize("name", SOFTMAXES)
def test_spellings_of_the_mask(name):
    fun = functools.partial(einsums, weigh=SOFTMAXES[name])
    check(fun, [(Q, K, V, mask) for mask in SHARED.values()])
    check(fun, [(Q, K, V, mask) for mask in PER_ROW])


@pytest.mark.parametrize("name", READS)
def test_spellings_of_the_products(name):
    check(READS[name], [(Q, K, V, mask) for mask in SHARED.values()])


def test_what_is_hidden_is_not_read():
    fast = optimize(einsums, passes=[WINDOW], verify=True)
    spoiled = np.where(AT[:, None, None] < 60, V, np.nan)
    assert_close(fast(Q, K, spoiled, AT < 20), einsums(Q, K, V, AT < 20))


def test_scores_as_low_as_the_mask_or_not_finite():
    def fun(bias, visible):
        return einsums(Q, K, V, visible, lambda s, m: jax.nn.softmax(jnp.where(m, s * 0 + bias, -1e9)))

    fast, plain = optimize(fun, passes=[WINDOW], verify=True), jax.jit(fun)
    for bias in (0.0, -1e9, -2e9, -np.inf, np.inf, np.nan):
        assert_close(fast(bias, AT < 5), plain(bias, AT < 5))


def test_a_bias_from_outside_hides_only_where_it_is_low_enough():
    def fun(q, k, v, bias):
        return einsums(q, k, v, None, lambda s, _: jax.nn.softmax(s + bias))

    biases = [np.where(AT < 5, 0, low).astype(np.float32) for low in (-1e9, -1e4, -3, -np.inf)]
    check(fun, [(Q * scale, K, V, bias) for bias in biases for scale in (1, 1e4)])


def test_weights_that_are_also_returned_are_padded():
    def fun(q, k, v, visible):
        weights = weigh(jnp.einsum("bhd,bshd->bhs", q, k), visible)
        return jnp.einsum("bhs,bshd->bhd", weights, v), weights, jnp.cumsum(weights, -1)

    check(fun, [(Q, K, V, mask) for mask in SHARED.values()])


def test_zero_over_zero_is_nan_at_hidden_positions_too():
    def fun(q, k, v, visible, gate):
        weights = weigh(jnp.einsum("bhd,bshd->bhs", q, k), visible) * gate
        weights /= weights.sum(-1, keepdims=True)
        return jnp.einsum("bhs,bshd->bhd", weights, v), weights

    check(fun, [(Q, K, V, AT < 5, np.float32(gate)) for gate in (0, 2)])


def test_scores_that_are_also_returned_are_computed_in_full():
    def fun(q, k, v, visible):
        scores = jnp.einsum("bhd,bshd->bhs", q, k)
        return jnp.einsum("bhs,bshd->bhd", weigh(scores, visible), v), scores

    assert names(rewritten(WINDOW, fun, Q, K, V, AT < 5, differentiable=False)).count("dot_general") == 1
    assert_agree(WINDOW, fun, *((Q, K, V, mask) for mask in SHARED.values()))


@pytest.mark.parametrize(
    "softmax",
    [
        lambda s, m: jax.nn.softmax(s + jnp.where(m, 0, -1e4)),
        lambda s, m: jax.nn.softmax(jnp.where(m, s, -30.0)),
        lambda s, m: jax.nn.softmax(30 * jnp.tanh(jnp.where(m, s, -1e9))),
        lambda s, m: jax.nn.softmax(-jnp.where(m, s, -1e9)),
        lambda s, m: jax.nn.softmax(jnp.where(m, s, -1e9) * 1e-9),
        lambda s, m: jax.nn.softmax(jnp.where(m, s, -1e9), axis=1),
        lambda s, m: jax.nn.softmax((s := jnp.where(m, s, -1e9)) - s.max(-1, keepdims=True)),
        lambda s, m: weigh(s, m) + 0.01,
        lambda s, m: weigh(s, m)[..., ::-1],
    ],
)
def test_refuses_where_hidden_positions_count(softmax):
    refusal(WINDOW, functools.partial(einsums, weigh=softmax), Q, K, V, AT < 5, differentiable=False)


def test_refuses_with_a_reason():
    def rolled(s, m):
        return (weights := weigh(s, m)) * jnp.roll(weights, 1, -1)

    args = Q, K, V, AT < 5
    assert "strict" in refusal(WINDOW, einsums, *args, strict=True)
    assert "communication" in refusal(WINDOW, einsums, *args, device_count=2)
    assert "needs the masked ones" in refusal(WINDOW, functools.partial(einsums, weigh=rolled), *args)


def test_the_default_windows_are_few_and_only_where_they_pay():
    def shapes(length, queries=1):
        cache = jax.ShapeDtypeStruct((BATCH, length, HEADS, 64), np.float32)
        return jax.ShapeDtypeStruct((BATCH, queries, HEADS, 64), np.float32), cache, cache, 5

    def attend(q, k, v, n):
        return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=jnp.full(BATCH, n))

    default = WindowAttention()
    for length in (1024, 2**17):
        after = rewritten(default, attend, *shapes(length), differentiable=False)
        assert 2 < count(after, "exp") <= 6
        refusal(default, lambda *args, after=after: ir.evaluate(after, args), *shapes(length))
    refusal(default, attend, *shapes(16), differentiable=False)
    refusal(default, attend, *shapes(512, queries=512), differentiable=False)
    refusal(default, lambda q, k, v, _: attend(q, k, v, 5), *shapes(512), differentiable=False)
    assert "WindowAttention" in str(explain(attend)(*shapes(512)))


def test_derivatives():
    def loss(k, attend):
        return (attend(Q, k, V, AT < 20) ** 2).sum()

    after = rewritten(WINDOW, einsums, Q, K, V, AT < 20)
    want = jax.grad(loss)(K, einsums)
    assert_close(jax.grad(loss)(K, lambda *args: ir.evaluate(after, args)[0]), want)
    assert_close(optimize(lambda k: jax.grad(loss)(k, einsums), passes=[WINDOW], verify=True)(K), want)


def test_rejects_wrong_windows():
    with pytest.raises(ValueError, match="positive whole numbers"):
        WindowAttention(windows=[0.5])
    assert WindowAttention(windows=np.array([32, 8])) == WINDOW


AFTER_THE_MASK = {
    "added": lambda scores, term: scores + term,
    "subtracted": lambda scores, term: scores - -term,
    "scaled": lambda scores, term: (scores + term / 4) * 4,
    "in_two_steps": lambda scores, term: scores + term / 2 + term / 2,
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", AFTER_THE_MASK)
@pytest.mark.parametrize(
    "hide", [lambda s, m: jnp.where(m, s, -1e9), lambda s, m: jnp.where(m, s, -np.inf), lambda s, m: s - 1e9 * ~m]
)
def test_a_term_added_after_the_mask_may_lift_hidden_scores(hide, name):
    def fun(q, k, v, visible, term):
        return einsums(q, k, v, visible, lambda s, m: jax.nn.softmax(AFTER_THE_MASK[name](hide(s, m), term)))

    terms = [np.where(AT == 90, size, 0).astype(np.float32) for size in (3, 2e9, 3e38, np.inf, np.nan)]
    check(fun, [(Q, K, V, AT < 5, term) for term in terms])


def test_a_later_mask_of_whole_rows_may_lift_hidden_scores():
    def fun(q, k, v, visible, rows):
        return einsums(q, k, v, visible, lambda s, m: jax.nn.softmax(jnp.where(rows, jnp.where(m, s, -np.inf), -1e9)))

    check(fun, [(Q, K, V, AT < 5, np.array([True, second])[:, None, None]) for second in (True, False)])


def test_other_exponentials_do_not_count_as_attentions():
    def windows(others):
        def fun(q, k, v, visible):
            return einsums(q, k, v, visible), functools.reduce(lambda z, _: jnp.exp(z), range(others), q[0, 0, 0])

        cache = jax.ShapeDtypeStruct((BATCH, 8192, HEADS, 16), "float32")
        remarks = explain(fun)(Q, cache, cache, np.arange(8192) < 9).remarks
        return [remark.message for remark in remarks if remark.pass_name == "WindowAttention"]

    assert windows(40) == windows(0) != []
