"""The rewrite on jaxprs: whatever the padding holds, results are those at the true size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sized
from helpers import assert_close, count, find, line_of, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jaxpasses import ir
from jaxpasses.shapes import NoExactRule, confirm, erase_shapes, expressions

GARBAGE = np.float32([np.nan, np.inf, -np.inf, 1e30, -7, 0])


def symbolic(fun, *specs):
    scope = jax.export.SymbolicScope()
    shapes = [jax.export.symbolic_shape(spec, scope=scope) for spec in specs]
    return ir.trace_tree(fun, [jax.core.ShapedArray(shape, np.dtype("float32")) for shape in shapes])[0]


def check(fun, sizes, bucket=12):
    """Compare with jit at each size, with several kinds of garbage."""
    before = symbolic(fun, "n, 3")
    erased = erase_shapes(before, {"n": bucket})
    ir.check_well_formed(erased)
    assert all(ir.has_static_shape(var) for eqn in ir.walk(erased) for var in eqn.outvars)
    run = jax.jit(lambda *args: ir.evaluate(erased, args))
    for n in sizes:
        x = normal(n, n, 3)
        exact = ir.trace_tree(fun, [jax.typeof(x)])[0]
        want = jax.jit(functools.partial(ir.evaluate, exact))([x])
        for garbage in (*GARBAGE[:4], np.resize(GARBAGE, (bucket - n, 3))):
            results = run(n, np.concatenate([x, np.broadcast_to(garbage, (bucket - n, 3))]))
            assert_close([trimmed(got, like.shape) for got, like in zip(results, want)], want)
        if n > 1:
            assert is_confirmed(before, n, exact)


def is_confirmed(symbolic, n, exact):
    flat = ir.inline_calls(symbolic, ir.plain_body)
    return confirm.compare(flat, {"n": n}, exact, confirm.floats_from_sizes(flat)).same


def trimmed(padded, shape):
    if jnp.issubdtype(padded.dtype, jax.dtypes.prng_key):
        return padded[: shape[0]]
    padded, true = np.array(padded), tuple(map(slice, shape))
    kept = padded[true].copy()
    padded[true] = 0
    assert not padded.any(), "results are padded with zeros"
    return kept


@pytest.mark.sweep
@pytest.mark.parametrize("name", sized.FUNCTIONS)
def test_results_agree_and_the_size_is_confirmed(name):
    check(sized.FUNCTIONS[name], [1, 7, 12])


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(sized.STEPS)), min_size=2, max_size=4), st.booleans(), st.integers(2, 9))
def test_random_programs(steps, differentiated, n):
    def fun(x):
        return functools.reduce(lambda x, step: sized.STEPS[step](x), steps, x)

    check(sized.gradient(fun) if differentiated else fun, [n], bucket=9)


def test_padding_is_masked_by_select_and_only_where_positions_mix():
    def masks(fun):
        erased = ir.flatten(erase_shapes(symbolic(fun, "n, 3"), {"n": 8}), differentiable=False)
        assert not count(erased, "mul")
        return count(erased, "select_n")

    assert masks(lambda x: jnp.sin(x).sum(1).max()) == 1
    assert masks(lambda x: (x @ np.ones((3, 3), "f")).sum()) == 1
    assert masks(lambda x: x.T @ x) == 2


def test_several_dimensions_and_their_order():
    erased = erase_shapes(symbolic(lambda x, y: (x.ravel(), x @ y), "b, n", "n"), {"n": 5, "b": 4})
    assert [aval.shape for aval in erased.in_avals] == [(), (), (4, 5), (5,)]
    x, y = np.full((4, 5), np.nan, "f"), np.full(5, np.nan, "f")
    x[:2, :3], y[:3] = normal(0, 2, 3), 1
    flat, product = ir.evaluate(erased, [3, 2, x, y])
    assert_close((flat[:6], product[:2]), (x[:2, :3].ravel(), x[:2, :3].sum(1)))


def test_a_scan_over_the_axis_takes_only_the_true_steps():
    seen = []

    def fun(x):
        return lax.scan(lambda c, row: (jax.debug.callback(seen.append, row[0], ordered=True), row), None, x)[1]

    erased = erase_shapes(symbolic(fun, "n, 3"), {"n": 8})
    ir.evaluate(erased, [3, np.arange(24, dtype="f").reshape(8, 3)])
    jax.effects_barrier()
    assert seen == [0, 3, 6] and find(erased, "while")


def spectrum(x):
    return jnp.fft.fft(x, axis=0)


@pytest.mark.parametrize(
    "fun, operation",
    [
        (spectrum, "fft"),
        (lambda x: jnp.linalg.eigh(x @ x.T), "eigh"),
        (lambda x: lax.linalg.lu(x), "not square"),
        (lambda x: jax.random.bits(jax.random.key(0, impl="rbg"), x.shape), "generator"),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, x.shape, (1, 1), "VALID"), "window"),
        (lambda x: jax.new_ref(x)[...], "ref"),
    ],
)
def test_it_refuses_what_padding_would_change(fun, operation):
    with pytest.raises(NoExactRule, match=operation) as refusal:
        erase_shapes(symbolic(fun, "n, 3"), {"n": 8})
    assert fun is not spectrum or refusal.value.source == line_of(spectrum, "fft(")


def test_it_refuses_the_older_threefry():
    with jax.threefry_partitionable(False), pytest.raises(NoExactRule, match="threefry"):
        erase_shapes(symbolic(lambda x: jax.random.bits(sized.KEY, x.shape), "n, 3"), {"n": 8})


def test_a_lost_derivative_rule_is_an_error():
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), jnp.float32)
    erased = erase_shapes(jax.make_jaxpr(sized.steep)(like), {"n": 8})
    with pytest.raises(NotImplementedError, match="differentiate before erasing"):
        jax.grad(lambda x: ir.evaluate(erased, [5, x])[0].sum())(normal(0, 8, 3))


def test_a_missing_bucket_is_named():
    with pytest.raises(ValueError, match="'m'"):
        erase_shapes(symbolic(jnp.sin, "n, m"), {"n": 8})


@pytest.mark.parametrize("text", ["n - m", "mod(-n, 8)*m", "floordiv(n, m) + n^2", "max(n - 5, m) - min(n, 3)"])
def test_bounds_hold_at_every_size(text):
    size = expressions.parse(text)
    values = [size.at({"n": n, "m": m}) for n in range(1, 21) for m in range(1, 8)]
    low, high = size.bounds({"n": 20, "m": 7})
    assert low <= min(values) and max(values) <= high
    assert expressions.parse(str(size)) == size


def if_odd(fun, other=lambda x: x):
    return lambda x: fun(x) if x.shape[0] % 2 == 1 else other(x)


def calling(fun):
    return lambda x: jax.pure_callback(fun, x, x)


def scaled_by(factor):
    return lambda a: a * factor


@pytest.mark.parametrize(
    "fun",
    [
        if_odd(jnp.sin, jnp.cos),
        if_odd(lambda x: x[::-1]),
        if_odd(lambda x: x.T.reshape(x.shape)),
        if_odd(lambda x: x[0], lambda x: x[-1]),
        if_odd(lambda x: x[::2, 0], lambda x: x[::2, 1]),
        if_odd(lambda x: x * 1.0000001, lambda x: x * 1.0),
        if_odd(lambda x: x * 0.0, lambda x: x * -0.0),
        if_odd(lambda x: x + sized.TABLE[0], lambda x: x + sized.TABLE[1]),
        if_odd(lambda x: (x @ x.T).sum(0), lambda x: (x @ x.T).sum(1)),
        if_odd(lambda x: x.at[1:].set(0), lambda x: x.at[:-1].set(0)),
        if_odd(lambda x: x.at[1:].set(1), lambda x: x.at[1:].add(1)),
        if_odd(lambda x: jnp.pad(x, 1), lambda x: jnp.pad(x, 1, constant_values=2)),
        if_odd(lambda x: lax.cumsum(x, 0), lambda x: lax.cumsum(x, 0, reverse=True)),
        if_odd(lambda x: x.at[sized.INDICES].get(mode="fill"), lambda x: x.at[sized.INDICES].get(mode="clip")),
        if_odd(lambda x: (jax.debug.print("odd"), x)[1]),
        if_odd(calling(scaled_by(2)), calling(scaled_by(3))),
        lambda x: calling(scaled_by(x.shape[0]))(x),
        lambda x: lax.fori_loop(int(x.shape[0] == 7), x.shape[0], lambda i, y: y * 2, x),
        lambda x: lax.scan(lambda c, r: (c + r, c), x[0], x, reverse=x.shape[0] == 7),
        lambda x: lax.cond(x[0, 0] > 0, if_odd(jnp.sin), jnp.cos, x),
        lambda x: jax.random.normal(jax.random.key((x.shape[0] == 7 and 1) or 0), x.shape),
        lambda x: x * isinstance(x.shape[0], int),
        lambda x: x * {7: 2}.get(x.shape[0], 1),
        lambda x: jnp.array_equal(x[:, 0], jnp.zeros(7)),
    ],
)
def test_another_path_at_this_size_is_never_confirmed(fun):
    exact = ir.trace_tree(fun, [jax.typeof(normal(0, 7, 3))])[0]
    assert not is_confirmed(symbolic(fun, "n, 3"), 7, exact)
