"""Random work whose rows a mask zeroes: masked losses, mixtures of experts and one-hot products."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax
from parts import fixed

BATCH, LENGTH, WIDTH, EXPERTS = 3, 4, 6, 5
TOKENS = BATCH * LENGTH


def _ids(n, *shape, high):
    """Integers that change with `n`, which is known only at run time."""
    spread = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    return (spread**2 // 3 * n + spread * (n > 0)) % high


def _convolution(x, w):
    rows = x.reshape(-1, WIDTH, 1)
    kernel = w[:3, :1, None]
    return lax.conv_general_dilated(rows, kernel, [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC")).reshape(x.shape)


def _per_lane_cond(x, w):
    def one(row, i):
        return lax.switch(i, [lambda: jnp.tanh(row @ w), lambda: row, lambda: jnp.sin(row @ w.T) @ w])

    return jax.vmap(one)(x.reshape(TOKENS, WIDTH), jnp.arange(TOKENS) ** 2 % 3).reshape(x.shape)


# From an array of batch, length and width, and a square weight, to such an array.
WORK = {
    "product": lambda x, w: jnp.tanh(x @ w + w[0]),
    "tied": lambda x, w: x @ w.T,
    "relu": lambda x, w: jax.nn.relu(x + 9) - 9,
    "softmax": lambda x, w: jax.nn.softmax(x),
    "norm": lambda x, w: x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1),
    "flat": lambda x, w: jnp.sin(x.reshape(TOKENS, WIDTH) @ w).reshape(x.shape),
    "time_major": lambda x, w: jnp.sin(x.swapaxes(0, 1) @ w).swapaxes(0, 1),
    "features_first": lambda x, w: jnp.sin(jnp.einsum("ij,bsj->isb", w, x)).T,
    "positions": lambda x, w: x + w[:LENGTH],
    "per_sequence": lambda x, w: jnp.einsum("bsi,bij->bsj", x, w * w[:BATCH, :1, None]),
    "shifted": lambda x, w: jnp.sin(jnp.pad(x, [(0, 0), (1, 2), (0, 0)]) @ w + 1)[:, 2:-1],
    "mixing": lambda x, w: jnp.cumsum(x, 1) / 2,
    "centred": lambda x, w: x - x.mean(0),
    "halves": lambda x, w: jnp.concatenate(jnp.split(x @ w, 2, -1)[::-1], -1),
    "picked": lambda x, w: x + jnp.take_along_axis(x, _ids(1, BATCH, LENGTH, 1, high=WIDTH), -1),
    "scan": lambda x, w: lax.scan(lambda x, row: (jnp.sin(x * row), None), x, w[:2])[0],
    "remat": lambda x, w: jax.checkpoint(lambda x: jnp.sin(x @ w))(x),
    "convolution": _convolution,
    "per_lane_cond": _per_lane_cond,
}
MASKS = {
    "tokens": lambda n: _ids(n, BATCH, LENGTH, high=5) < 2,
    "sequences": lambda n: _ids(n, BATCH, 1, high=3) < 1,
    "positions": lambda n: _ids(n, 1, LENGTH, high=3) == 0,
    "one_each": lambda n: _ids(n, BATCH, 1, high=LENGTH + 1) == jnp.arange(LENGTH),
    "any_of_two": lambda n: (_ids(n, BATCH, LENGTH, 2, high=7) == 1).any(-1),
}
ENDS = {
    "gate": lambda y, x, m: x + m[..., None] * y,
    "where": lambda y, x, m: jnp.where(m[..., None], y, x),
    "where_not": lambda y, x, m: jnp.where(m[..., None], 0, y),
    "loss": lambda y, x, m: (jax.nn.logsumexp(y, -1) * m).sum() / (m.sum() + 1),
    "each_sequence": lambda y, x, m: (y.sum(-1) * m).sum(1),
    "each_position": lambda y, x, m: (y * m[..., None]).sum(0),
    "flat_loss": lambda y, x, m: y.reshape(TOKENS, WIDTH).sum(1) @ jnp.broadcast_to(m, y.shape[:2]).ravel(),
    "shares": lambda y, x, m: y * (m / (m.sum() + x[0, 0, 0] ** 2 + 1))[..., None],
    "also_unmasked": lambda y, x, m: m[..., None] * y + y[:1],
    "second_mask": lambda y, x, m: jnp.where(m[::-1, ::-1, None], jnp.sin(m[..., None] * y + x), y * m[..., None]),
}


def masked(x, w, n, work, mask, end):
    y = x
    for name in work:
        y = WORK[name](y, w)
    return ENDS[end](y, x, MASKS[mask](n))


def _hot(ids):
    return jax.nn.one_hot(ids, EXPERTS)


_ROWS = np.arange(TOKENS, dtype=np.int32)[:, None]
GATES = {
    "one_hot": lambda ids, g: (_hot(ids) * g[..., None]).sum(1),
    "einsum": lambda ids, g: jnp.einsum("tk,tke->te", g, _hot(ids)),
    "first": lambda ids, g: _hot(ids[:, 0]),
    "added": lambda ids, g: jnp.zeros((TOKENS, EXPERTS), g.dtype).at[_ROWS, ids].add(g),
    "set": lambda ids, g: jnp.zeros((TOKENS, EXPERTS), g.dtype).at[_ROWS, ids[:, :1]].set(g[:, :1]),
    "flags": lambda ids, g: jnp.where((ids[..., None] == np.arange(EXPERTS)).any(1), g[:, :1], 0),
    "renormalized": lambda ids, g: (_hot(ids) * g[..., None]).sum(1) / (1 + g[:, :1] ** 2),
    "filled": lambda ids, g: jax.nn.softmax(jnp.where(_hot(ids).sum(1) > 0, g[:, :1], -1e9)),
}


def experts(x, w, n, gate, form):
    """Some ids are out of range, and some tokens choose one expert twice."""
    x, ids = x.reshape(TOKENS, WIDTH), _ids(n, TOKENS, 2, high=EXPERTS + 1)
    stack, g = jnp.sin(w + fixed(EXPERTS, WIDTH, WIDTH)) / 2, jnp.cos(x[:, :2])
    gates = GATES[gate](ids, g)

    def expert(weight):
        return jnp.tanh(x @ weight) @ weight.T

    if form == "loop":
        return sum(gates[:, e, None] * expert(stack[e]) for e in range(EXPERTS))
    if form == "compared":
        return sum(jnp.where(ids == e, g, 0).sum(1, keepdims=True) * expert(stack[e]) for e in range(EXPERTS))
    if form == "scan":
        return lax.scan(lambda y, each: (y + each[0][:, None] * expert(each[1]), None), x, (gates.T, stack))[0]
    if form == "before":
        return jnp.einsum("teh,ehd->td", gates[..., None] * jnp.tanh(jnp.einsum("td,edh->teh", x, stack)), stack)
    y = jnp.stack([expert(weight) for weight in stack], 1) if "stack" in form else jax.vmap(expert, 0, 1)(stack)
    if "taken" in form:
        return jnp.take_along_axis(y, ids[..., None], 1, mode="fill", fill_value=1) * g[..., None]
    if "normalized" in form:
        y = y / jnp.sqrt((y * y).sum(-1, keepdims=True))
    return jnp.einsum("te,ted->td", gates, y)


FORMS = "loop compared scan before stack stack_taken stack_normalized axis axis_taken axis_normalized".split()
# `hot` has the batch and the length.
HOT_USES = {
    "lookup": lambda hot, x, w: hot @ w[:LENGTH],
    "bag": lambda hot, x, w: jnp.einsum("bs,sd->d", hot, w[:LENGTH]),
    "own_row": lambda hot, x, w: jnp.einsum("bs,bsd->db", hot, x),
    "segments": lambda hot, x, w: hot.T @ x[:, 0],
    "counts": lambda hot, x, w: hot.sum(0) * w[0, 0],
    "weighted": lambda hot, x, w: (hot * x[..., 0]) @ w[:LENGTH],
    "selected": lambda hot, x, w: jnp.where(hot[..., None] > 0, x, 0).sum(1),
    "blend": lambda hot, x, w: x * (1 - hot[..., None]) + w[:BATCH, None] * hot[..., None],
    "where": lambda hot, x, w: jnp.where(hot[..., None] == 0, x, x[::-1]),
    "added": lambda hot, x, w: x + hot[..., None] * (w[0] - x),
    "other_rows": lambda hot, x, w: x * (1 - hot[::-1, :, None]) + w[0] * hot[..., None],
}


def one_hot(x, w, n, use, first, dtype):
    ids = (_ids(n, BATCH, high=LENGTH + 2) + first - 1).astype(dtype)
    hot = ids[:, None] == first + jnp.arange(LENGTH, dtype=dtype)
    return HOT_USES[use](hot.astype(x.dtype), x, w)


def _one_of(table):
    return st.sampled_from(list(table))


masks = st.tuples(st.just("masked"), st.lists(_one_of(WORK), min_size=1, max_size=3), _one_of(MASKS), _one_of(ENDS))
mixtures = st.tuples(st.just("experts"), _one_of(GATES), _one_of(FORMS))
one_hots = st.tuples(st.just("one_hot"), _one_of(HOT_USES), st.integers(0, 2), _one_of(["int32", "int8", "uint8"]))
statements = st.one_of(masks, masks, mixtures, one_hots)


def run(vector, n, kind, *options):
    """A vector like the one given, which depends on every element of the result and on its position."""
    x = jnp.sin(jnp.resize(vector, (BATCH, LENGTH, WIDTH)) + 3 * fixed(BATCH, LENGTH, WIDTH))
    w = jnp.sin(jnp.resize(vector[::-1], (WIDTH, WIDTH)) + 3 * fixed(WIDTH, WIDTH)) / 2
    y = jnp.ravel({"masked": masked, "experts": experts, "one_hot": one_hot}[kind](x, w, n, *options))
    return jnp.sin(y @ fixed(len(y), len(vector)) / len(y) ** 0.5)
