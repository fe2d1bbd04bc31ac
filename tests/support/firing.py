"""For each pass, a program on which it fires. Every argument with axes has eight rows or a multiple."""

import decoders
import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from jax import lax

from jaxpasses import passes


def dear(x):
    weight = jnp.cos(jnp.arange(x.shape[1] ** 2, dtype=x.dtype)).reshape(x.shape[1], -1) / x.shape[1]
    return jnp.tanh(jnp.tanh(x @ weight) @ weight)


def decided(level, x):
    return lax.cond(level > 3, lambda: jnp.where(level > 1, x + 1, dear(x)), lambda: x)


def on_a_scalar(level, x):
    return jnp.where(level > 3, dear(x), x)


def two_conds(level, x):
    return x + lax.cond(level > 3, dear, jnp.abs, lax.cond(level > 3, jnp.sin, dear, x) + 1)


def vmapped_cond(level, x):
    weight = (x[:1, :1] + jnp.eye(x.shape[1])) / level
    return jax.vmap(lambda row: lax.cond(row[0] > level / 5, lambda: jnp.tanh(row @ weight), lambda: row))(x)


def per_lane(level, x):
    return jnp.where(x[:, :1] > level / 5, dear(x), x)


def masked_gradient(level, x):
    return jax.grad(lambda x: jnp.sin(per_lane(level, x).cumsum(1)).sum())(x)


def one_hot_product(level, x):
    return jnp.einsum("bi,bij->bj", jax.nn.one_hot((x > 0).sum(1) + level, x.shape[1]), x[:, :, None] * x[:, None])


def attend(x, shown):
    x = jnp.tanh(x @ jnp.cos(jnp.arange(4.0).reshape(2, 2)))
    return x + jax.nn.softmax(jnp.where(shown, x @ x.mT, -1e30)) @ x


def as_positions(x):
    return x.reshape(len(x), -1, 2)


def causal(level, x):
    return attend(as_positions(x) * level, jnp.tri(x.shape[1] // 2, dtype=bool)).reshape(x.shape)


def padded(level, x):
    return jnp.tile(attend(as_positions(x), jnp.arange(x.shape[1] // 2) < level)[:, 0], x.shape[1] // 2)


def sampler(level, x):
    def step(i, x):
        return x.at[:, i].set(attend(x, jnp.tri(x.shape[1], dtype=bool))[:, i - 1])

    return lax.fori_loop(level, x.shape[1] // 2, step, as_positions(x)).reshape(x.shape)


def selected_write(level, x):
    return jnp.where(x[:, :1] > 0, x.at[jnp.arange(len(x)), (level + jnp.arange(len(x))) % 16].set(7), x)


def last_row(level, x):
    return x + dear(x)[-level]


def settling(level, x):
    def step(state, _):
        x, done = state
        return (jnp.where(done, x, dear(x)), done | (jnp.abs(x).max() < level / 8)), None

    return lax.scan(step, (x, x.max() > 99), length=40)[0][0]


def uneven_lanes(level, x):
    return jax.vmap(lambda row: lax.while_loop(lambda y: y @ y > level / 999, lambda y: dear(y[None])[0] / 2, row))(x)


def layers_in_a_loop(level, x):
    def layer(y, scale):
        return jnp.tanh(y + dear(x * scale)), None

    return lax.fori_loop(0, 4, lambda _, y: lax.scan(layer, y, jnp.arange(2.0) + level)[0], x)


def swapping(level, x):
    def step(i, x):
        return x.at[:, i].set(x[:, level]).at[:, level].set(x[:, i])

    return lax.fori_loop(0, 8, step, x)


def restacked(level, x):
    return lax.fori_loop(0, level, lambda _, s: jnp.stack([s[1] + 1, s[0] / 2]), jnp.stack([x, -x]))[0]


def transposed(level, x):
    return jnp.einsum("bi,bij->bj", x, (x[:, :4, None] * x[:, None] + level).swapaxes(1, 2))


def smoothed(level, x):
    return jax.vmap(lambda row: jnp.convolve(row, jnp.arange(3.0) / level, "same"))(x)


def diffused(level, x):
    def laplacian(u):
        return sum(jnp.roll(u, shift, 1) for shift in (-2, -1, 1, 2)) - 4 * u

    return laplacian(laplacian(x) / level)


def distances(level, x):
    points = x.reshape(len(x), -1, 2)
    return jnp.tile(jnp.square(points - level).sum(-1), 2)


def filtered(level, x):
    def step(rows, _):
        return rows.at[:, jnp.array([0, 3, 3])].add(jnp.sin(rows[:, :3]) / level), None

    return lax.scan(step, x, length=3)[0]


def pairs(level, x):
    return x + jnp.exp(-jnp.square(x[..., None] - x[:, None]) / level).sum(-1)


def python_loop(level, x):
    for i in range(5):
        x = jnp.sin(x * level + i)
    return x


def decoder(level, x):
    tokens = jnp.sin(x.reshape(len(x), 1, -1, 8) * jnp.arange(4.0)[:, None, None] * level).swapaxes(0, 1)
    zeros = jnp.zeros_like(tokens[0])[:, None].repeat(decoders.LENGTH, 1)
    return decoders.generate(tokens, caches=[zeros, zeros])[1].swapaxes(0, 1).reshape(len(x), -1)


ARGS = np.int32(4), normal(0, 32, 16)
PROGRAMS = {
    "Simplify": (passes.Simplify(), on_a_scalar),
    "ShareOperands": (passes.ShareOperands(), vmapped_cond),
    "PruneSwitches": (passes.PruneSwitches(), decided),
    "ComputeParts": (passes.ComputeParts(min_gain=0), last_row),
    "SkipZeros": (passes.SkipZeros(chunk=2, min_gain=0), masked_gradient),
    "IndexOneHots": (passes.IndexOneHots(min_gain=0), one_hot_product),
    "BlockAttention": (passes.BlockAttention(block=2), causal),
    "TrimPadding": (passes.TrimPadding(lengths=[4]), padded),
    "DeriveKVCache": (passes.DeriveKVCache(min_gain=0), sampler),
    "HoistInvariants": (passes.HoistInvariants(min_gain=0), layers_in_a_loop),
    "DropFinishedLanes": (passes.DropFinishedLanes(chunk=2), uneven_lanes),
    "WriteInPlace": (passes.WriteInPlace(min_gain=0), swapping),
    "ExitEarly": (passes.ExitEarly(every=2), settling),
    "FunctionalizeConds": (passes.FunctionalizeConds(min_gain=0), on_a_scalar),
    "MergeConds": (passes.MergeConds(), two_conds),
    "SplitStackedCarries": (passes.SplitStackedCarries(min_gain=0), restacked),
    "FoldTransposes": (passes.FoldTransposes(max_rows=1), transposed),
    "WindowAttention": (passes.WindowAttention(windows=[8]), decoder),
    "CompactLanes": (passes.CompactLanes(chunk=2, max_share=0.5, min_gain=0), per_lane),
    "NarrowSelects": (passes.NarrowSelects(min_gain=0), selected_write),
    "TransposeKVCache": (passes.TransposeKVCache(order="bhsd"), decoder),
    "Respell": (passes.Respell(prefer="shifted_products"), smoothed),
    "StoreStencils": (passes.StoreStencils(min_gain=0), diffused),
    "SplitShortAxes": (passes.SplitShortAxes(min_gain=0), distances),
    "FuseSmallLoops": (passes.FuseSmallLoops(min_gain=0), filtered),
    "TileLargeValues": (passes.TileLargeValues(min_gain=0), pairs),
    "RollLoops": (passes.RollLoops(min_seconds=0), python_loop),
    "OutlineSubgraphs": (passes.OutlineSubgraphs(lambda eqn: eqn.primitive.name != "tanh"), on_a_scalar),
}
