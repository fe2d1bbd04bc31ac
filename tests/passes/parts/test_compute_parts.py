import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, assert_close, count, find, mesh, normal, refusal, rewritten, run_pass
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, ir, optimize
from jaxpasses.passes import ComputeParts

PARTS = ComputeParts(min_gain=0)
LOWERING = {"differentiable": False}
X, W = normal(0, 4, 32, 8), normal(1, 8, 8) / 3
# In range, at the edges, negative, out of range and repeated.
INDICES = [np.int32(row) for row in ([5, 9, 2, 20], [0, 31, -1, 31], [32, -33, 99, 7], [-99, 3, 3, 3])]
INPUTS = [(X, W, index) for index in INDICES]


def layer(x, w):
    return jnp.tanh(x @ w)


def work(jaxpr, name="dot_general"):
    return sum(ir.size(eqn.outvars[0]) for eqn in find(jaxpr, name))


def check(fun, inputs=INPUTS, *, most=0.55, name="dot_general"):
    before, after, remarks = run_pass(PARTS, fun, *inputs[0], **LOWERING)
    assert remarks[0].applied and work(after, name) <= most * work(before, name)
    assert_agree(PARTS, fun, *inputs, **LOWERING)
    return after


READERS = {
    "window": lambda y, i: y[:, 3:9],
    "last": lambda y, i: y[:, -1],
    "strided": lambda y, i: y[:, 1::4],
    "backwards": lambda y, i: y[:, 20:3:-5],
    "two_axes": lambda y, i: y[1, 5:7],
    "run_time": lambda y, i: y[:, i[0]],
    "run_time_window": lambda y, i: lax.dynamic_slice_in_dim(y, i[0], 5, 1),
    "window_of_a_window": lambda y, i: lax.dynamic_slice_in_dim(y, i[0], 9, 1)[:, 1::3],
    "rows": lambda y, i: y[:, i],
    "clipped_rows": lambda y, i: y.at[:, i].get(mode="clip"),
    "filled_rows": lambda y, i: jnp.take(y, i, 1, fill_value=7),
    "rows_of_nan": lambda y, i: jnp.take(y, i, 1),
    "narrow_indices": lambda y, i: jnp.take(y, i.astype(jnp.uint8), 1),
    "grid_of_rows": lambda y, i: y[:, i.reshape(2, 2)],
    "one_per_batch": lambda y, i: y[jnp.arange(4), i],
    "along_axis": lambda y, i: jnp.take_along_axis(y, i[:, None, None], 1),
    "two_per_batch": lambda y, i: jnp.take_along_axis(y, jnp.stack([i, i - 1], 1)[..., None], 1),
    "vmapped_window": lambda y, i: jax.vmap(lambda y, i: lax.dynamic_slice_in_dim(y, i, 3))(y, i),
    "pairs": lambda y, i: y[i[::-1] % 4, i],
    "flattened": lambda y, i: y.reshape(-1, 8)[i * 3],
    "several": lambda y, i: (y[:, 0], y[:, -1], y[:, i[0]], y[:, i[1:3]]),
    "split": lambda y, i: jnp.split(y, 4, 1)[2],
    "unstacked": lambda y, i: jnp.unstack(y)[1],
}


@pytest.mark.parametrize("name", READERS)
def test_readers(name):
    check(lambda x, w, i: READERS[name](layer(layer(x, w), w), i))


def attention(x, w):
    scores = jnp.where(jnp.tri(32, dtype=bool), jnp.einsum("bqd,bkd->bqk", x @ w, x), -jnp.inf)
    return x + jax.nn.softmax(scores) @ x


PRODUCERS = {
    "norms": lambda x, w: jax.nn.softmax(jax.nn.standardize(layer(x, w))),
    "attention": attention,
    "transposed": lambda x, w: layer(x.swapaxes(0, 1), w).swapaxes(0, 1),
    "flattened": lambda x, w: layer(x.reshape(-1, 8), w).reshape(x.shape),
    "heads": lambda x, w: layer(x, w).reshape(4, 32, 2, 4).max(2),
    "padded": lambda x, w: jnp.pad(layer(x[:, 4:], w), [(0, 0), (1, 3), (0, 0)], constant_values=2),
    "concatenated": lambda x, w: jnp.concatenate([layer(x[:, :6], w), -layer(x[:, 6:], w)], 1),
    "rolled": lambda x, w: jnp.roll(layer(x, w), 5, 1),
    "reversed": lambda x, w: layer(x, w)[:, ::-1],
    "stacked": lambda x, w: jnp.stack([layer(x, w), x], -1),
    "table": lambda x, w: layer(x + jnp.sin(jnp.arange(32.0)[:, None] * jnp.arange(8)), w),
    "call": lambda x, w: jax.jit(jax.checkpoint(layer))(x, w),
    "cond": lambda x, w: lax.cond(w[0, 0] > 0, layer, lambda x, w: x, layer(x, w), w),
    "cond_that_mixes": lambda x, w: lax.cond(w[0, 0] > 0, attention, lambda x, w: layer(x.cumsum(1), w), x, w),
    "loop": lambda x, w: lax.fori_loop(0, 3, lambda _, x: layer(x, w), x),
    "dropout": lambda x, w: layer(x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), w),
    "written": lambda x, w: layer(x, w).at[..., 2].set(1),
    "solved": lambda x, w: jax.scipy.linalg.solve_triangular(
        w + 9 * jnp.eye(8), layer(x, w).reshape(-1, 8).T
    ).T.reshape(x.shape),
}


@pytest.mark.sweep
@pytest.mark.parametrize("reader", ["window", "run_time", "rows", "one_per_batch"])
@pytest.mark.parametrize("name", PRODUCERS)
def test_producers(name, reader):
    check(lambda x, w, i: READERS[reader](PRODUCERS[name](x, w), i))


IMAGE, KERNEL = normal(2, 2, 3, 40, 12), normal(3, 3, 3, 3, 3) / 4


def convolve(x, k, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, k, strides, padding, **options)


def pool(x, operation, start, padding="SAME"):
    return lax.reduce_window(x, start, operation, (1, 1, 3, 2), (1, 1, 2, 1), padding)


SLIDING = {
    "same": lambda x, k: convolve(jnp.exp(convolve(x, k) / 9), k),
    "residual": lambda x, k: (y := convolve(x, k)) + convolve(jnp.cos(y), k),
    "valid": lambda x, k: convolve(convolve(x, k, padding="VALID"), k, padding="VALID"),
    "strided": lambda x, k: convolve(convolve(x, k) + 1, k, (2, 1)),
    "dilated": lambda x, k: convolve(convolve(x, k) + 1, k, rhs_dilation=(3, 1)),
    "grouped": lambda x, k: convolve(convolve(x, k) + 1, k[:, :1], feature_group_count=3),
    "causal": lambda x, k: convolve(convolve(x, k) + 1, k, padding=[(2, 0), (1, 1)]),
    "max_pool": lambda x, k: pool(convolve(x, k) - 9, lax.max, -np.inf),
    "sum_pool": lambda x, k: pool(convolve(x, k) + 1, lax.add, 0.0),
}
CROPS = {
    "edge": lambda y, i: y[:, :, :3, 2:5],
    "strided": lambda y, i: y[1:, :, -7::3],
    "run_time": lambda y, i: lax.dynamic_slice_in_dim(y, i[0], 3, 2),
    "points": lambda y, i: y[:, :, i[:2], i[2:] % 8],
}


@pytest.mark.sweep
@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("name", SLIDING)
def test_halos(name, crop):
    inputs = [(IMAGE, KERNEL, index) for index in INDICES]
    check(lambda x, k, i: CROPS[crop](SLIDING[name](x, k), i), inputs, name="conv_general_dilated")


@pytest.mark.parametrize("rows", [slice(0, 5), slice(7, 12), slice(-4, None)])
def test_the_halo_of_a_transposed_convolution(rows):
    def fun(x, k):
        return convolve(convolve(x, k) + 1, k, padding=[(2, 1), (1, 1)], lhs_dilation=(2, 1))[:, :, rows]

    check(fun, [(IMAGE, KERNEL)], name="conv_general_dilated")


def test_one_channel_of_a_convolution():
    check(lambda x, k: convolve(x, k)[:, 1], [(IMAGE, KERNEL)], name="conv_general_dilated")


def test_an_operand_of_which_nothing_is_read_is_not_computed():
    after = check(lambda x, w, i: jnp.concatenate([jnp.sin(x @ w), jnp.cos(x @ w.T)], 1)[:, 40:44])
    assert count(after, "sin") == 0 and count(after, "dot_general") == 1


def test_an_index_that_is_computed_from_another_part():
    def fun(x, w, i):
        y = layer(x, w)
        return y[:, y[:, 0].argmax()]

    check(fun)


@pytest.mark.parametrize("first, second", [(3, 2), (31, 2), (3, 20)])
def test_a_window_of_a_window_is_clamped_twice(first, second):
    def fun(x, w, first, second):
        return layer(lax.dynamic_slice_in_dim(x, first, 9, 1), w)[:, second]

    fast = optimize(fun, passes=[PARTS])
    assert work(explain(fast)(X, W, first, second).after) == 32
    assert_close(fast(X, W, first, second), layer(X[:, min(first, 23) + min(second, 8)], W))


def test_integers_and_keys():
    def fun(keys, i):
        drawn = jax.vmap(lambda key: jax.random.randint(key, (8, 8), 0, 9))(keys)
        return (drawn @ drawn)[i], jax.vmap(jax.random.split)(keys)[i]

    check(fun, [(jax.random.split(jax.random.key(0), 32), index) for index in INDICES])


def test_it_stops_at_what_mixes_the_axis_and_says_so():
    x, w = jax.ShapeDtypeStruct((1024, 512), np.float32), jax.ShapeDtypeStruct((512, 512), np.float32)
    _, after, (missed, applied) = run_pass(ComputeParts(), lambda x, w: layer(layer(x, w).cumsum(0), w)[-1], x, w)
    assert sorted(ir.size(dot.outvars[0]) for dot in find(after, "dot_general")) == [512, 1024 * 512]
    assert applied.applied and "dot_general" in applied.message
    assert not missed.applied and "cumsum is read, but it mixes the positions" in missed.message


def test_refusals():
    refusal(PARTS, lambda x, w: ((y := x @ w)[:, 0], y), X, W)
    refusal(PARTS, lambda x, w: (y := x @ w)[:, 0] + y.sum(1), X, W)
    refusal(PARTS, lambda x, w: (x @ w)[:, 1:], X, W)
    refusal(PARTS, lambda x, w, i: (x @ w)[:, jnp.tile(i, 8)], *INPUTS[0])
    refusal(PARTS, lambda key: jax.random.bits(key, (32, 8))[3], jax.random.key(0))
    assert "communication" in refusal(PARTS, lambda x, w: (x @ w)[:, 0], X, W, device_count=2)


def test_an_effect_still_sees_the_whole():
    seen = []

    def fun(x, w):
        y = layer(x, w)
        jax.debug.callback(lambda y: seen.append(y.shape), y)
        return layer(y, w)[:, 0]

    check(fun, [(X, W)])
    jax.effects_barrier()
    assert seen == [X.shape] * 2


def test_it_goes_only_as_far_as_it_pays():
    x, w = jax.ShapeDtypeStruct((4096, 2048), np.float32), jax.ShapeDtypeStruct((2048, 1), np.float32)
    rows = jax.ShapeDtypeStruct((2048,), np.int32)
    refusal(ComputeParts(), lambda x, w, rows: (x @ w)[rows], x, w, rows)
    refusal(ComputeParts(), lambda x, rows: jnp.sin(x)[rows], x, rows)  # XLA fuses it into the gather


def test_work_that_xla_hoists_is_not_repeated_for_each_trip():
    refusal(PARTS, lambda x, w: lax.fori_loop(0, 32, lambda i, total: total + (x @ w)[:, i], x[:, 0]), X, W)


def test_it_comes_to_rest():
    for name in ("attention", "flattened", "concatenated"):
        after = rewritten(PARTS, lambda x, w, i, name=name: PRODUCERS[name](x, w)[:, i], *INPUTS[0], **LOWERING)
        refusal(PARTS, lambda *args, after=after: ir.evaluate(after, args), *INPUTS[0], **LOWERING)


def test_inside_shard_map():
    fun = jax.shard_map(
        lambda x, w, i: layer(x, w.T @ w)[:, i[0]] + (w @ w)[i[0] % 8],
        mesh=mesh(),
        in_specs=(P("i"), P(), P("i")),
        out_specs=P("i"),
    )
    fast = optimize(fun, passes=[PARTS], verify=True)
    assert work(explain(fast)(*INPUTS[0]).after) < 256
    assert_close([fast(*args) for args in INPUTS], [jax.jit(fun)(*args) for args in INPUTS])


def test_derivatives_of_the_result():
    def fun(x, w, i):
        return READERS["rows"](PRODUCERS["concatenated"](attention(x, w), w), i)[:, :, :3] + layer(x, w)[:, i, :3]

    after = rewritten(PARTS, fun, *INPUTS[1])

    def gradient(f):
        return jax.grad(lambda x, w: (f(x, w, INDICES[1]) ** 2).sum(), (0, 1))(X, W)

    assert_close(gradient(lambda *args: ir.evaluate(after, args)[0]), gradient(fun))


def test_scratch_memory_falls_with_the_work():
    def fun(x, w):
        return layer(layer(x, w), w)[-1]

    args = jax.ShapeDtypeStruct((4096, 256), np.float32), jax.ShapeDtypeStruct((256, 256), np.float32)
    ours, plain = (jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes for jit in (optimize, jax.jit))
    assert 100 * ours < plain


def test_rows_of_a_joined_table_are_computed_alone():
    def fun(steps):
        angles = jnp.arange(20_000.0)[:, None] * jnp.exp(-jnp.arange(96) / 10)
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)[steps]

    (cosine,) = find(explain(fun)(np.arange(16)).after, "cos")
    assert ir.size(cosine.outvars[0]) == 16 * 96
