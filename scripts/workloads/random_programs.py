"""Random programs of realistic size, each with data that suits the passes and data that does not."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

# From a matrix and a square weight to a matrix of the same shape.
ARMS = {
    "product": lambda x, w: jnp.tanh(x @ w),
    "two_products": lambda x, w: jnp.tanh(x @ w) @ w,
    "transposed_product": lambda x, w: jnp.tanh(x @ w) @ w.T,
    "gram": lambda x, w: jnp.tanh(x @ (w @ w.T)),
    "smooth": lambda x, w: jnp.exp(jnp.tanh(x)) - 1,
    "logarithm": lambda x, w: jnp.log1p(jnp.abs(x)),
    "waves": lambda x, w: jnp.sin(x) + jnp.cos(2 * x),
    "cheap": lambda x, w: jnp.abs(x) * 0.5 + 0.25,
    "softmax": lambda x, w: jax.nn.softmax(x),
    "normalized": lambda x, w: jax.nn.standardize(x @ w),
    "noise": lambda x, w: x / 2 + jax.vmap(_noise)(x),
    "running_sum": lambda x, w: jnp.cumsum(x, 1) / x.shape[1],
    "loop": lambda x, w: lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w), x),
    "special": lambda x, w: x.at[:, :2].set(special.gammainc(2.5, jnp.abs(x[:, :2]).astype(float)).astype(x.dtype)),
}
OTHER_ARMS = {
    "same": lambda x, w: x,
    "zeros": lambda x, w: jnp.zeros_like(x),
    "scaled": lambda x, w: x * 0.5,
    "product": lambda x, w: jnp.sin(x) @ w,
}
PRODUCERS = {
    "none": lambda x, w: x,
    "affine": lambda x, w: x * 0.9 + 0.1,
    "tanh": lambda x, w: jnp.tanh(x),
    "reversed": lambda x, w: x[::-1],
    "rolled": lambda x, w: jnp.roll(x, 1, 1),
    "product": lambda x, w: x @ w,
}
READERS = {
    "none": lambda y, x, w: y,
    "residual": lambda y, x, w: (y + x) / 2,
    "sum": lambda y, x, w: y.sum(),
    "row_means": lambda y, x, w: y.mean(1),
    "rows": lambda y, x, w: y[np.arange(4) * (len(y) // 4)],
    "corner": lambda y, x, w: y[:2, :8],
    "product": lambda y, x, w: y @ w,
    "transposed": lambda y, x, w: y.T,
}


def _noise(row):
    return jax.random.uniform(jax.random.key((1e3 * row[0]).astype(int)), row.shape, row.dtype)


@dataclasses.dataclass(frozen=True)
class Spec:
    """The first of each field's choices is the simplest, towards which a slow program is shrunk."""

    kind: str
    arm: str = "product"
    other: str = "same"
    negated: bool = False
    producer: str = "none"
    reader: str = "none"
    loop: str = "none"
    dtype: str = "float32"
    closed_over: bool = False
    rows: int = 256
    width: int = 128


def scalar_select(spec, flags, x, w, _):
    return _select(spec, flags[0], x, w)


def gate(spec, flags, x, w, _):
    return flags[0].astype(x.dtype) * ARMS[spec.arm](x, w) + OTHER_ARMS[spec.other](x, w)


def row_select(spec, flags, x, w, _):
    return _select(spec, flags[:, None], x, w)


def column_select(spec, flags, x, w, _):
    return _select(spec, jnp.resize(flags, x.shape[1]), x, w)


def element_select(spec, flags, x, w, _):
    return _select(spec, flags[:, None] & (x < 9), x, w)


def vmapped_cond(spec, flags, x, w, _):
    return jax.vmap(lambda flag, row: _cond(spec, flag, row[None], w)[0])(flags, x)


def chained_conds(spec, flags, x, w, _):
    return _cond(dataclasses.replace(spec, negated=False), flags[0], _cond(spec, flags[0], x, w) + 1, w)


def computed_before_cond(spec, flags, x, w, _):
    y = ARMS[spec.arm](x, w)
    return lax.cond(flags[0] != spec.negated, lambda: y, lambda: OTHER_ARMS[spec.other](x, w))


def logging_conds(spec, flags, x, w, i):
    row = _cond(spec, flags[0], x[:1] * 1, w) if spec.other != "zeros" else _select(spec, flags[0], x[:1], w)
    return lax.cond(flags[0], lambda: x.at[i].set(row[0]), lambda: x)


def selected_write(spec, flags, x, w, i):
    rows = jnp.arange(len(x))
    place = (slice(None), i) if spec.other == "zeros" else (rows, (i + rows) % x.shape[1])
    return jnp.where(flags[:, None] != spec.negated, x.at[place].set(w[0, 0] * i), x)


def restacking(spec, flags, x, w, i):
    def step(j, stack):
        return jnp.stack([stack[0].at[j].set(w[0]), OTHER_ARMS[spec.other](stack[1], w)])

    return lax.fori_loop(0, 8, step, jnp.stack([x, -x])).sum(0)


def tied_head(spec, flags, x, w, i):
    return jnp.tanh(w[i][None] @ x.T).T * x[:, :1] if spec.negated else w[i][None] @ x.T


def decoder(spec, flags, x, w, _):
    """The share of flags that are set is how full the cache is."""
    batch, heads = (1, 4) if spec.negated else (4, 2)
    cache = x.reshape(batch, -1, heads, x.shape[1] // heads)
    length = cache.shape[1]
    start = jnp.clip(flags.mean() * length - 8, 0, length - 8).astype(int)

    def step(i, state):
        k, v = (cache.at[:, start + i].set(state[0]) for cache in state[1:])
        scores = jnp.einsum("bhd,bshd->bhs", state[0], k) / 8
        weights = jax.nn.softmax(jnp.where(jnp.arange(length) <= start + i, scores, -jnp.inf))
        return jnp.tanh(jnp.einsum("bhs,bshd->bhd", weights, v)), k, v

    return lax.fori_loop(0, 8, step, (cache[:, 0], cache, -cache))[0].reshape(batch, -1)


def _part(spec, y, i):
    """A few rows or columns, or nearly half."""
    count = len(y) * 3 // 8 if spec.negated else 2
    if spec.other == "zeros":
        return y[(i + 7 * jnp.arange(count)) % len(y)]
    if spec.other == "scaled":
        return y[:, :: 3 if spec.negated else y.shape[1]]
    return y[-count:] if spec.other == "same" else lax.dynamic_slice_in_dim(y, i, count)


def part(spec, flags, x, w, i):
    return _part(spec, ARMS[spec.arm](x, w), i)


def gradient_of_part(spec, flags, x, w, i):
    arm = ARMS["product" if spec.arm == "noise" else spec.arm]
    return jax.grad(lambda w: jnp.square(_part(spec, arm(x, w) @ w, i)).sum())(w)


def crop(spec, flags, x, w, i):
    image, kernel = x.reshape(1, -1, 16, 8), w.ravel()[: 9 * 64].reshape(3, 3, 8, 8)
    for _ in range(2):
        image = jnp.tanh(lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))
    return _part(spec, image[0], i)


def diagonal(spec, flags, x, w, _):
    y = ARMS[spec.arm](x, w)
    if spec.other == "scaled":
        return y @ jnp.diag(w[0])
    square = y.T @ x if spec.negated else y[:1024] @ x[:1024].T
    return jnp.trace(square) if spec.other == "zeros" else jnp.diag(square)


def trajectory(spec, flags, x, w, i):
    def step(x, _):
        return OTHER_ARMS["scaled"](x, w) + 0.1, ARMS[spec.arm](x, w)

    return _part(spec, lax.scan(step, x[:64], length=16)[1], i)


def sorted_end(spec, flags, x, w, _):
    """Flags put the keys in the order that suits a heap least."""
    keys = x.reshape(-1, 1024) - flags.mean().astype(x.dtype) * jnp.arange(1024, dtype=x.dtype)
    return (jnp.sort if spec.other == "same" else jnp.argsort)(keys)[:, : 256 if spec.negated else 8]


def frozen_scan(spec, flags, x, w, _):
    """With all flags set it never freezes."""
    last = (40 * flags.mean()).astype(int)

    def step(state, i):
        x, done = state
        x = jnp.where(done[:, None] if spec.negated else done[0], x, ARMS[spec.arm](x, w) + 0.01 * i.astype(x.dtype))
        return (x, done | (i >= last)), x[:, 0] if spec.other == "zeros" else None

    (x, _), column = lax.scan(step, (x[:128], jnp.zeros(len(x[:128]), bool)), jnp.arange(32))
    return x if column is None else column


def fixed_count(spec, flags, x, w, _):
    """It settles only if no flag is set."""
    drift = flags.any().astype(x.dtype)
    return lax.fori_loop(0, 64 if spec.negated else 400, lambda _, y: drift * (ARMS[spec.arm](y, w) / 2 - y), x[:32])


def uneven_loop(spec, flags, x, w, _):
    """Flagged rows make all trips, and the others a few, or all but one."""

    def one(flag, row):
        trips = jnp.where(flag, 24, 23 if spec.negated else 3)
        return lax.fori_loop(0, trips, lambda _, y: ARMS[spec.arm](y[None], w)[0], row)

    return jax.vmap(one)(flags[:1024], x[:1024])


def reread_carry(spec, flags, x, w, _):
    def step(i, state):
        x, total = state
        if spec.other == "zeros":
            return x.at[i].set(x[7 * i]).at[7 * i].set(x[i]), total
        if spec.other == "scaled":
            arms = [lambda: x, lambda: x.at[i].set(total), lambda: x.at[i].add(ARMS[spec.arm](total[None], w)[0])]
            return lax.switch(flags[i] + i % 2, arms), total
        return x.at[i].set(w[0]), total + x[i]

    x, total = lax.fori_loop(0, 32, step, (x, x[0]))
    return x + total


def invariant_layers(spec, flags, x, w, _):
    def layer(y, scale):
        return jnp.tanh(y + ARMS[spec.arm](x[:128] * scale, w)), None

    def steps(w):
        return lax.scan(lambda y, _: (jnp.tanh(y @ ARMS["product"](w, w)), None), x[:32], length=8)[0].sum()

    if spec.negated:
        return jax.grad(steps)(w)
    return lax.fori_loop(0, 2 if spec.other == "zeros" else 8, lambda _, y: lax.scan(layer, y, w[0, :2])[0], x[:128])


def _select(spec, flags, x, w):
    arms = ARMS[spec.arm](x, w), OTHER_ARMS[spec.other](x, w)
    return jnp.where(~flags, *arms[::-1]) if spec.negated else jnp.where(flags, *arms)


def _cond(spec, flag, x, w):
    arms = ARMS[spec.arm], OTHER_ARMS[spec.other]
    return lax.cond(~flag, *arms[::-1], x, w) if spec.negated else lax.cond(flag, *arms, x, w)


def masked_gradient(spec, flags, x, w, _):
    def loss(x, w):
        y = row_select(spec, flags, x, w, _) if spec.other != "zeros" else ARMS[spec.arm](x, w) * flags[:, None]
        return jnp.square(y.astype(float)).mean()

    return _derivatives(spec, loss, x, w)


def mixture_of_experts(spec, flags, x, w, _):
    """With all flags set, every token goes to the same two experts."""
    stack, arm = w * (1 + jnp.arange(8, dtype=w.dtype)[:, None, None] / 8), ARMS[spec.arm]

    def mixed(x, stack):
        scores, chosen = lax.top_k(x[:, :8] + 9 * flags[:, None] * (jnp.arange(8) < 2), 2)
        gates = (jax.nn.one_hot(chosen, 8, dtype=x.dtype) * jax.nn.softmax(scores)[..., None]).sum(1)
        if spec.other == "same":
            return jnp.einsum("te,etd->td", gates, jax.vmap(arm, (None, 0))(x, stack))
        return sum(gates[:, e, None] * arm(x, stack[e]) for e in range(8))

    if spec.other == "zeros":
        return mixed(x, stack)
    return _derivatives(spec, lambda *args: jnp.square(mixed(*args).astype(float)).mean(), x, stack)


def one_hot(spec, flags, x, w, i):
    """Ids are out of range where no flag is set."""
    hot = jax.nn.one_hot(jnp.where(flags, (7 * jnp.arange(len(x)) + i) % len(w), -1), len(w), dtype=x.dtype)
    if spec.other == "same":
        return x * (1 - hot) + w[0, 0] * hot
    if spec.other == "zeros":
        return x + hot @ w
    return _derivatives(spec, lambda x, w: jnp.sin(hot @ w * (hot * x).sum(1, keepdims=True)).sum(), x, w)


def _attend(spec, x, w, shown):
    y = ARMS[spec.arm](x, w)
    return x + jax.nn.softmax(jnp.where(shown, y @ x.T / x.shape[1], -1e9)) @ y


def masked_attention(spec, flags, x, w, _):
    """A fixed mask, or documents of which there is only one if all flags are set."""
    at, documents = jnp.arange(len(x)), jnp.cumsum(~flags) // 64
    shown = {"same": at[:, None] >= at, "zeros": jnp.abs(at[:, None] - at) < 100}.get(spec.other)
    shown = documents[:, None] == documents if shown is None else shown
    if spec.other in ("zeros", "scaled") and not spec.negated:
        return _attend(spec, x, w, shown)
    return _derivatives(spec, lambda *args: jnp.square(_attend(spec, *args, shown).astype(float)).mean(), x, w)


def padded_batch(spec, flags, x, w, _):
    """With all flags set there is no padding."""
    length = min(len(x), 128)
    valid = jnp.arange(length) <= flags.mean() * length

    def pooled(x, w):
        rows = jax.vmap(lambda x: _attend(spec, _attend(spec, x, w, valid), w, valid))(x.reshape(-1, length, len(w)))
        return (rows * valid[:, None]).sum(1)

    if spec.other == "same":
        return pooled(x, w)
    return _derivatives(spec, lambda *args: jnp.square(pooled(*args).astype(float)).mean(), x, w)


def sampler_without_cache(spec, flags, x, w, _):
    def step(i, x):
        return x.at[i].set(jnp.tanh(_attend(spec, x, w, jnp.tri(len(x), dtype=bool)))[i - 1])

    return lax.fori_loop(1, 4 if spec.negated else 16, step, x[:256])


def _derivatives(spec, loss, x, w):
    """The gradient or, if negated, a product with the Hessian, in the shape of `x`."""
    gradient = jax.grad(loss, (0, 1))
    by_x, by_w = jax.jvp(gradient, (x, w), (x, w))[1] if spec.negated else gradient(x, w)
    return x + by_x + by_w.reshape(-1, x.shape[1]).mean(0)


KINDS = {
    kind.__name__: kind
    for kind in [
        scalar_select,
        gate,
        row_select,
        column_select,
        element_select,
        vmapped_cond,
        chained_conds,
        computed_before_cond,
        logging_conds,
        selected_write,
        restacking,
        tied_head,
        decoder,
        part,
        gradient_of_part,
        crop,
        diagonal,
        trajectory,
        sorted_end,
        frozen_scan,
        fixed_count,
        uneven_loop,
        reread_carry,
        masked_gradient,
        mixture_of_experts,
        one_hot,
        masked_attention,
        padded_batch,
        sampler_without_cache,
        invariant_layers,
    ]
}
CHOICES = {
    "arm": list(ARMS),
    "other": ["same", *OTHER_ARMS],
    "negated": [False, True],
    "producer": ["none", "none", *PRODUCERS],
    "reader": ["none", "none", *READERS],
    "loop": ["none", "none", "own", "callers"],
    "dtype": ["float32", "float32", "float32", "bfloat16", "float16"],
    "closed_over": [False, False, False, True],
}
SHARES_OF_FLAGS = (1.0, 0.4, 0.15, 0.0)
_TRIPS = 6


def draw(rng, kind):
    choices = {name: options[rng.integers(len(options))] for name, options in CHOICES.items()}
    rows, width = 2 ** int(rng.integers(5, 13)), 2 ** int(rng.integers(5, 9))
    return Spec(kind, **choices, rows=rows, width=width)


def simpler(spec):
    changes = ({name: options[0]} for name, options in CHOICES.items() if getattr(spec, name) != options[0])
    return [dataclasses.replace(spec, **change) for change in changes]


@functools.lru_cache(maxsize=64)
def _normal(rows, width, dtype, scale=1.0):
    return jnp.asarray(np.random.default_rng(rows).normal(0, scale, (rows, width)), dtype)


def arguments(spec, share):
    flags = np.random.default_rng(1).random((_TRIPS, spec.rows)) < share
    weight = _normal(spec.width, spec.width, spec.dtype, spec.width**-0.5)
    return jnp.asarray(flags), _normal(spec.rows, spec.width, spec.dtype), weight


def build(spec, decorate):
    """The jitted program. With a caller's loop, only its step is decorated."""
    constant = arguments(spec, 0)[2]

    def step(flags, x, w, i):
        w = constant if spec.closed_over else w
        y = KINDS[spec.kind](spec, flags, PRODUCERS[spec.producer](x, w), w, i)
        return READERS[spec.reader](y, x, w) if y.shape == x.shape else y

    def looped(step, flags, x, w):
        def body(x, inputs):
            y = step(inputs[0], x, w, inputs[1])
            if y.shape == x.shape:
                return y, None
            return x.at[0, 0].set(jnp.tanh(y.mean()).astype(x.dtype)), None

        return lax.scan(body, x, (flags, jnp.arange(_TRIPS)))[0]

    if spec.loop == "callers":
        return jax.jit(functools.partial(looped, decorate(step)))
    if spec.loop == "own":
        return decorate(functools.partial(looped, step))
    return decorate(lambda flags, x, w: step(flags[0], x, w, flags[1].argmax() % _TRIPS))
