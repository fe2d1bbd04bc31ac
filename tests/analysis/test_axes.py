"""The table of axes, checked against the primitives themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.restriction import restrict
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit import restricted
from jaxpasses.emit.parts import Rows

LANES = 6
BATCH = normal(0, LANES, 6, 4)
KERNEL = normal(1, 3, 4, 4)


def key_of(x):
    return jax.random.key((x[0, 0] * 1000).astype(jnp.int32))


def index_of(x):
    return (x[:3, 0] * 4).astype(jnp.int32)


PER_LANE = {
    "elementwise": lambda x: jnp.where(x > 0, jnp.sin(x) * x[:, :1], jnp.clip(x, -1, x[0])),
    "reductions": lambda x: x.sum(0) + x.argmax(0) + x.max() + lax.reduce(x, 0.0, lambda a, b: a + b, [0]),
    "views": lambda x: jnp.tile(jnp.concatenate([x.T[::-1], jnp.pad(x[1:5:2].T, ((0, 0), (1, 3)))]), 2),
    "stacks": lambda x: jnp.stack(jnp.unstack(x)[::2], 1) + jnp.split(x, 2)[0].T,
    "reshapes": lambda x: x.reshape(-1).reshape(2, 1, 12).squeeze(1),
    "products": lambda x: x @ KERNEL[0] @ x.T + jnp.einsum("ij,kj->ki", x, x),
    "convolution": lambda x: lax.conv(jnp.stack([x.T, -x.T]), KERNEL.T, (1,), "SAME"),
    "own_kernels": lambda x: lax.conv(x.T[None], x.reshape(2, 4, 3), (1,), "SAME"),
    "pooling": lambda x: jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 1), "SAME").sum())(x),
    "cumulative": lambda x: jnp.cumsum(x, 0) + lax.cummax(x, 1, reverse=True),
    "sorts": lambda x: jnp.argsort(x, 0)[:, :2] + lax.top_k(x, 2)[1],
    "gather": lambda x: x[index_of(x)] + lax.dynamic_slice(x, (index_of(x)[0], 0), (3, 4)) + jnp.array(KERNEL)[0, 0],
    "scatter": lambda x: lax.dynamic_update_slice(x.at[index_of(x)].add(x[:3]), x[:2, :2], index_of(x)[:2]),
    "random": lambda x: jax.random.normal(jax.random.fold_in(jax.random.split(key_of(x))[1], 3), (5,)),
    "sampling": lambda x: jax.random.categorical(key_of(x), x) + jax.random.permutation(key_of(x), 6),
    "bits": lambda x: lax.bitcast_convert_type(x, jnp.uint8).sum(-1),
    "linear_algebra": lambda x: jnp.linalg.cholesky(x.T @ x + jnp.eye(4)) + jnp.linalg.det(x[:4]),
    "fft": lambda x: jnp.fft.rfft(x).real,
    "scan": lambda x: lax.scan(lambda c, row: (jnp.tanh(c @ KERNEL[0] + row), c), jnp.zeros(4), x, reverse=True)[1],
    "scan_with_zeros_of_two_meanings": lambda x: lax.scan(lambda c, _: (c + jnp.zeros(6), None), x[:, 0], length=2)[0],
    "while": lambda x: lax.while_loop(lambda y: jnp.abs(y).sum() < 99, lambda y: y * 2, x),
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, lax.cond(jnp.array(True), jnp.exp, jnp.tanh, x)),
    "calls": lambda x: jax.checkpoint(jax.nn.relu)(x),
}

MIXING = {
    "reduce_sum": lambda x: x - x.mean(0),
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "rev": lambda x: x[::-1],
    "sort": lambda x: jnp.sort(x, 0),
    "concatenate": lambda x: jnp.roll(x, 1, 0),
    "gather": lambda x: x[jnp.array([1, 0, 2, 3, 5, 4])],
    "scatter": lambda x: x.at[jnp.array([1])].set(0.0),
    "reshape": lambda x: x.reshape(4, 6, 6).swapaxes(0, 1),
    "dot_general": lambda x: jnp.einsum("ab,bcd->acd", x[:, :, 0], x),
    "scan": lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x)[1],
    "reduce_max": lambda x: lax.fori_loop(0, 2, lambda _, y: y / y.max(), x),
    "reduce_or": lambda x: lax.while_loop(lambda y: (y < 0).any(), lambda y: y + 1, x),
    "transposed_in_a_loop": lambda x: lax.fori_loop(0, 3, lambda _, y: y.swapaxes(0, 1), x),
    "iota": lambda x: lax.fori_loop(0, 2, lambda _, y: y + jnp.arange(6.0)[:, None, None], x),
    "constant": lambda x: lax.fori_loop(0, 2, lambda _, y: jax.jit(lambda y: y + BATCH)(y), x),
    "one_key": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "unsafe_keys": jax.vmap(
        lambda x: jax.random.key_data(jax.random.split(jax.random.key(index_of(x)[0], impl="unsafe_rbg")))
    ),
    "rbg_keys": jax.vmap(lambda x: jax.random.normal(jax.random.key(index_of(x)[0], impl="rbg"), (5,))),
}


def sliced(fun, lanes):
    """The plan for some lanes of a result, and the lanes that it computes."""
    jaxpr = ir.flatten(jax.make_jaxpr(fun)(BATCH), differentiable=True)
    slicing = restrict(Graph(jaxpr), [(jaxpr.outvars[0], (0,))], [LANES], owned=range(len(jaxpr.eqns)))

    @jax.jit
    def run(x):
        values = ir.Values.entering(jaxpr, [x])
        values.replay(slicing.whole_eqns())
        return restricted.on_rows(slicing, values, Rows([jnp.array(lanes)]))[0]

    return slicing, run(BATCH)


@pytest.mark.parametrize("name", PER_LANE)
def test_lanes_stay_apart_under_vmap(name):
    fun = jax.vmap(PER_LANE[name])
    want = jax.jit(fun)(BATCH)
    for lanes in ([4, 1], [3]):
        slicing, got = sliced(fun, lanes)
        assert len(slicing.taken) == 1 and not slicing.mixers
        assert_close(got, want[np.array(lanes)])


@pytest.mark.parametrize("name", MIXING)
def test_what_mixes_lanes_runs_whole(name):
    _, got = sliced(MIXING[name], [4, 1])
    assert_close(got, jax.jit(MIXING[name])(BATCH)[np.array([4, 1])])


@pytest.mark.parametrize("name", ["cumsum", "sort", "scan", "reduce_max", "reduce_or"])
def test_names_the_equation_that_mixes(name):
    assert [eqn.primitive.name for eqn in sliced(MIXING[name], [0])[0].mixers.values()] == [name]
