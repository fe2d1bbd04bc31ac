"""Random small transformers: with any mask, with padding, and in a sampling loop that has no cache."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax
from parts import fixed

BATCH, LENGTH, HEADS, WIDTH = 3, 12, 2, 4
AT = np.arange(LENGTH, dtype=np.int32)


def valid(n):
    """Padding, or none, depending on `n`, which is known only at run time. With -1, one row is empty."""
    return jnp.stack([3 + 3 * n, 2 + n, 4 * (n != 0) + 1])[:, None] > AT


def _documents(n):
    number = (AT * (n + 1) // 7)[None]
    return number[:, :, None] == number[:, None]


# From the valid positions and `n`, flags for the batch, the queries and the keys.
MASKS = {
    "causal": lambda v, n: jnp.tri(LENGTH, dtype=bool)[None],
    "band": lambda v, n: ((AT[:, None] >= AT) & (AT[:, None] < AT + 3))[None],
    "strictly_before": lambda v, n: (jnp.arange(LENGTH)[:, None] > jnp.arange(LENGTH))[None],
    "ahead": lambda v, n: jnp.tri(LENGTH, k=1, dtype=bool)[None],
    "documents": lambda v, n: _documents(n) & (AT[:, None] >= AT),
    "keys": lambda v, n: v[:, None],
    "both": lambda v, n: v[:, None] & v[:, :, None],
    "causal_and_keys": lambda v, n: v[:, None] & jnp.tri(LENGTH, dtype=bool),
}
HIDINGS = {
    "select": lambda scores, shown: jnp.where(shown, scores, -1e30),
    "bias": lambda scores, shown: scores + jnp.where(shown, 0, jnp.finfo(scores.dtype).min),
    "scaled": lambda scores, shown: jnp.where(shown, scores, -1e9) / 2,
}


def attend(x, w, shown, hiding="select", dropout=False):
    q, k, v = (jnp.sin(x @ w + i).reshape(BATCH, LENGTH, HEADS, -1) for i in range(3))
    weights = jax.nn.softmax(HIDINGS[hiding](jnp.einsum("bqhd,bkhd->bhqk", q, k), shown[:, None]))
    if dropout:
        weights = jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, weights.shape), weights / 0.8, 0)
    return x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)


def _convolution(x, w, padding):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, jnp.stack([w, w.T]), [1], [padding], rhs_dilation=[2], dimension_numbers=numbers)


# Work after an attention. The last five mix positions in a way that is not causal, or that no pass follows.
WORK = {
    "none": lambda x, w: x,
    "dense": lambda x, w: jax.nn.standardize(jax.nn.relu(x @ w + 9) + x, epsilon=0.1),
    "positions": lambda x, w: x * fixed(LENGTH, WIDTH),
    "flat": lambda x, w: jnp.tanh(x.reshape(-1, WIDTH) @ w).reshape(x.shape),
    "causal_convolution": lambda x, w: _convolution(x, w, (2, 0)),
    "shift": lambda x, w: x + jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1] @ w,
    "running_sum": lambda x, w: jnp.cumsum(x, 1) / 4,
    "linear_attention": lambda x, w: (x @ x.mT * jnp.tri(LENGTH)) @ x / 16,
    "batch_norm": lambda x, w: x - x.mean(0),
    "centred_convolution": lambda x, w: _convolution(x, w, (1, 1)),
    "norm_of_positions": lambda x, w: x - x.mean(1, keepdims=True),
    "reversed": lambda x, w: x[:, ::-1],
    "next": lambda x, w: jnp.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)]),
}


def model(x, w, shown, hiding, work, form):
    def layer(x, w):
        return WORK[work](attend(x, w, shown, hiding, form == "dropout"), w), None

    if form == "scanned":
        return lax.scan(layer, x, jnp.stack([w, -w]))[0]
    return layer(x, w)[0] if form == "one" else attend(layer(x, w)[0], -w, shown, hiding)


ENDS = {
    "all": lambda y, v: y,
    "first": lambda y, v: y[:, 0],
    "last": lambda y, v: y[jnp.arange(BATCH), v.sum(1) - 1],
    "pooled": lambda y, v: (y * v[..., None]).sum(1) / (v.sum(1, keepdims=True) + 1),
    "masked": lambda y, v: jnp.where(v[..., None], y, 0),
    "next_token": lambda y, v: (jax.nn.logsumexp(y[:, :-1], -1) * v[:, 1:]).sum(),
    "flat_loss": lambda y, v: jnp.sin(y.reshape(-1, WIDTH)).sum(1) @ v.ravel(),
    "mean": lambda y, v: y.mean(1),
}


def padded(x, w, n, mask, hiding, work, form, end):
    return ENDS[end](model(x, w, MASKS[mask](valid(n), n), hiding, work, form), valid(n))


def _scanned(step, buffer, first, n):
    return lax.scan(lambda buffer, i: (step(i, buffer), None), buffer, jnp.arange(first, LENGTH))[0]


LOOPS = {
    "scan": _scanned,
    "counted": lambda step, buffer, first, n: lax.fori_loop(first, LENGTH, step, buffer),
    # It starts and ends out of range for some `n`, and makes no trip for another.
    "while": lambda step, buffer, first, n: lax.fori_loop(first + 3 * n, LENGTH - 1 + n, step, buffer),
}
STEPS = {
    "next": lambda run, i, x: x.at[:, i].set(run(x)[:, i - 1]),
    "blended": lambda run, i, x: jnp.where(
        jnp.arange(LENGTH)[:, None] == i, jnp.take(run(x), i - 1, 1, mode="clip")[:, None], x
    ),
    "sliced": lambda run, i, x: lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(run(x), i - 2, 1, 1), i, 1),
    "same": lambda run, i, x: x.at[:, i].set(run(x)[:, i]),
    "earlier": lambda run, i, x: x.at[:, i - 2].set(run(x)[:, i]),
    "changing": lambda run, i, x: x.at[:, i].set(run(x * jnp.cos(i))[:, i - 1]),
}


def sampled(x, w, n, mask, hiding, work, form, loop, step):
    def run(x):
        return jnp.sin(model(x, w, MASKS[mask](valid(n), n), hiding, work, form))

    return LOOPS[loop](lambda i, x: STEPS[step](run, i, x), x, 2, n)


def _models(*masks):
    usual = ["none", "dense", "positions", "flat"]
    tables = [[*masks, *MASKS], HIDINGS, [*usual * 3, *WORK], ["one", "two", "two", "scanned", "dropout"]]
    return [st.sampled_from(list(table)) for table in tables]


statements = st.one_of(
    st.tuples(st.just("padded"), *_models("keys", "both", "causal"), st.sampled_from(list(ENDS))),
    st.tuples(
        st.just("sampled"),
        *_models(*["causal", "band", "causal_and_keys"] * 2),
        st.sampled_from(list(LOOPS)),
        st.sampled_from(["next", "blended", "sliced", *STEPS]),
    ),
)


def run(vector, n, kind, *options):
    """A vector like the one given, which depends on every element of the result and on its position."""
    x = jnp.sin(jnp.resize(vector, (BATCH, LENGTH, WIDTH)) + 3 * fixed(BATCH, LENGTH, WIDTH))
    w = jnp.sin(jnp.resize(vector[::-1], (WIDTH, WIDTH)) + 3 * fixed(WIDTH, WIDTH)) / 2
    y = jnp.ravel({"padded": padded, "sampled": sampled}[kind](x, w, n, *options))
    return jnp.sin(y @ fixed(len(y), len(vector)) / len(y) ** 0.5)
