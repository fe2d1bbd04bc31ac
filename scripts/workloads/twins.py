"""The benchmark's programs as an expert would rewrite them. Each takes the arguments of its namesake.

A twin keeps the program's interface and the capacity of its buffers, and may use what its author knows of the data.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from workloads import benchmark
from workloads.benchmark import layers

BY_PROGRAM = {}


def twin(fun):
    BY_PROGRAM[fun.__name__] = fun
    return fun


@twin
def nested_choices(level, x, weight):
    return x + (level > 3)


@twin
def gated_gradient(weight, use_head, x):
    with_head = jax.value_and_grad(lambda weight: jnp.square(layers(x, weight)).mean())
    return lax.cond(use_head, with_head, lambda weight: (jnp.square(x).mean(), jnp.zeros_like(weight)), weight)


@twin
def optax_multisteps(weights, batches):
    import optax

    def accumulate(total, x):
        return jax.tree.map(jnp.add, total, jax.grad(benchmark.reconstruction_loss)(weights, x)), None

    muon = optax.contrib.muon(1e-2)
    total, _ = lax.scan(accumulate, jax.tree.map(jnp.zeros_like, weights), batches)
    updates, _ = muon.update([grad / len(batches) for grad in total], muon.init(weights), weights)
    return optax.apply_updates(weights, updates)


def _craftax_in_two_halves():
    """The environment's step without its reset, and the reset. They draw the same random numbers as `env.step`."""
    env, params = benchmark.craftax()

    def advance(key, state):
        action_key, key = jax.random.split(key)
        step_key, reset_key = jax.random.split(key)
        obs, state, reward, done, _ = env.step_env(step_key, state, env.action_space(params).sample(action_key), params)
        return (obs, state), reward, done, reset_key

    def restart(key, like):
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), env.reset_env(key, params), like)

    return advance, restart


@twin
def craftax_one_world(state, keys):
    advance, restart = _craftax_in_two_halves()

    def step(state, key):
        world, reward, done, reset_key = advance(key, state)
        obs, state = lax.cond(done, restart, lambda _, world: world, reset_key, world)
        return state, (obs.sum(), reward)

    return lax.scan(step, state, keys)[1]


@twin
def craftax_64_worlds(states, keys):
    advance, restart = map(jax.vmap, _craftax_in_two_halves())

    def step(states, keys):
        worlds, rewards, done, reset_keys = advance(keys, states)

        def fresh(lanes):
            return restart(reset_keys[lanes], jax.tree.map(lambda x: x[lanes], worlds))

        obs, states = _overwrite_flagged(worlds, done, fresh, chunk=2)
        return states, (obs.sum(1), rewards)

    return lax.scan(step, states, keys)[1]


def _overwrite_flagged(old, flags, fresh, chunk):
    """Put `fresh(lanes)` into the flagged lanes of `old`, `chunk` lanes at a time."""
    (flagged,) = jnp.nonzero(flags, size=flags.size, fill_value=flags.argmax())
    chunks = flagged.reshape(-1, chunk)

    def put(i, old):
        return jax.tree.map(lambda old, new: old.at[chunks[i]].set(new), old, fresh(chunks[i]))

    return lax.fori_loop(0, -(-flags.sum() // chunk), put, old)


@twin
def chained_conds(level, x):
    def eight_times(layer):
        return lambda x: functools.reduce(lambda x, _: layer(x), range(8), x)

    return lax.cond(level > 0, eight_times(lambda x: jnp.maximum(x * 1.01, -1)), eight_times(jnp.abs), x)


@twin
def unused_by_two_conds(done, x, weight):
    return lax.cond(done, lambda: (y := layers(x, weight), y.sum()), lambda: (x + 1, x[0, 0]))


@twin
def cond_in_a_loop(decay, x):
    def loop(layer):
        return lambda x: lax.fori_loop(0, 500, lambda _, x: layer(x + 0.01) - 0.01, x)

    return lax.cond(decay, loop(lambda x: x * 0.99), loop(jnp.abs), x)


@twin
def vmapped_cond(flags, x, weight):
    def step(x, flags):
        return _overwrite_flagged(x * 0.99, flags, lambda lanes: layers(x[lanes], weight), chunk=16), None

    return lax.scan(step, x, flags)[0]


@twin
@jax.vmap
def vmapped_append(xs):
    def step(carry, x):
        kept, count = carry
        return (kept.at[jnp.where(x > 0, count, len(xs))].set(x, mode="drop"), count + (x > 0)), None

    return lax.scan(step, (jnp.zeros_like(xs), 0), xs)[0]


@twin
def vmapped_history(steps):
    def record(i, logs):
        return logs.at[:, i].set(jnp.where(i < steps, jnp.sin(i), 0))

    return lax.fori_loop(0, steps.max(), record, jnp.zeros((len(steps), 4000)))


def _store(caches, news, position, axis):
    return [lax.dynamic_update_index_in_dim(cache, new, position, axis) for cache, new in zip(caches, news)]


def _attend_to_prefix(query, caches, position, order):
    """Attention that reads the shortest power-of-two prefix that holds `position`. `order` names the caches' axes."""
    axis = order.index("s")

    def within(length):
        keys, values = (lax.slice_in_dim(cache, 0, length, axis=axis) for cache in caches)
        scores = jnp.einsum(f"bhd,{order}->bhs", query * query.shape[-1] ** -0.5, keys)
        weights = jax.nn.softmax(jnp.where(jnp.arange(length) <= position, scores, -jnp.inf))
        return jnp.einsum(f"bhs,{order}->bhd", weights, values)

    capacity = caches[0].shape[axis]
    lengths = [*(2**power for power in range(5, (capacity - 1).bit_length())), capacity]
    branches = [functools.partial(within, length) for length in lengths]
    return lax.switch((position >= jnp.array(lengths)).sum(), branches)


@twin
def flax_decode(params, tokens):
    def step(carry, x):
        caches, position = carry
        query, *news = (
            jnp.einsum("bf,fhd->bhd", x[:, 0], params[name]["kernel"]) + params[name]["bias"]
            for name in ("query", "key", "value")
        )
        caches = _store(caches, news, position, axis=2)
        heads = _attend_to_prefix(query, caches, position, "bhsd")
        y = jnp.einsum("bhd,hdf->bf", heads, params["out"]["kernel"]) + params["out"]["bias"]
        return (caches, position + 1), y[:, None]

    return lax.scan(step, ([jnp.zeros((8, 8, 1024, 64), tokens.dtype)] * 2, 0), tokens)[1]


BY_PROGRAM["flax_decode_bfloat16"] = flax_decode


def _layer(caches, x, position, order):
    caches = _store(caches, [x, x], position, order.index("s"))
    return caches, jnp.tanh(x + _attend_to_prefix(x, caches, position, order))


@twin
def one_step_per_call(caches, x, position):
    return _layer(caches, x, position, "bshd")


@twin
def restacked_caches(x):
    def token(position, carry):
        (stack, x), written = carry, []
        for caches in stack:
            caches, x = _layer(caches, x, position, "bhsd")
            written.append(caches)
        return written, x

    return lax.fori_loop(0, 32, token, ([[jnp.zeros((4, 8, 512, 64))] * 2] * 4, x))[1]


BY_PROGRAM["scanned_layers"] = restacked_caches


@twin
def distilgpt2(params, prompt):
    """GPT-2 on one sequence, written out, with each weight read as it is stored."""
    model, length = params["transformer"], benchmark.GPT2_LENGTH
    words, blocks = model["wte"]["embedding"], [model["h"][str(n)] for n in range(len(model["h"]))]

    def affine(layer, x):
        return layer["kernel"] @ x + layer["bias"]

    def normalise(layer, x):
        return layer["scale"] * jax.nn.standardize(x, epsilon=1e-5) + layer["bias"]

    def token(position, carry):
        (tokens, stack), written = carry, []
        x = words[tokens[position]] + model["wpe"]["embedding"][position]
        for block, caches in zip(blocks, stack):
            query, *news = affine(block["attn"]["c_attn"], normalise(block["ln_1"], x)).reshape(3, 1, 12, 64)
            written.append(_store(caches, news, position, axis=1))
            x += affine(block["attn"]["c_proj"], _attend_to_prefix(query, written[-1], position, "bshd").ravel())
            hidden = jax.nn.gelu(affine(block["mlp"]["c_fc"], normalise(block["ln_2"], x)))
            x += affine(block["mlp"]["c_proj"], hidden)
        following = lax.cond(
            position + 1 < prompt.size,
            lambda: tokens[position + 1],
            lambda: jnp.argmax(words @ normalise(model["ln_f"], x)),
        )
        return tokens.at[position + 1].set(following), written

    start = jnp.pad(prompt[0], (0, length - prompt.size)), [[jnp.zeros((1, length, 12, 64))] * 2] * len(blocks)
    return lax.fori_loop(0, length - 1, token, start)[0][None]


@twin
def last_position(weight, x, lengths):
    return layers(x[jnp.arange(len(x)), lengths - 1], weight)


@twin
def gradient_of_rows(weight, x, rows):
    return jax.value_and_grad(lambda weight: jnp.square(layers(x[rows], weight)).mean())(weight)


@twin
def leverages(x, weights):
    return (x * jnp.linalg.solve((x.T * weights) @ x, x.T).T).sum(1) * weights


@twin
def thinned_simulation(field):
    def hundred_steps(field, _):
        return (lax.fori_loop(0, 100, lambda _, field: benchmark.relax(field), field),) * 2

    return lax.scan(hundred_steps, field, length=10)[1]


@twin
def best_matches(scores):
    return lax.top_k(scores, 20)[1]


@twin
def masked_iteration(matrix, vector):
    return lax.while_loop(
        lambda state: ~state[1], lambda state: benchmark.power_step(matrix, state[0]), (vector, False)
    )[0]


@twin
def mandelbrot(points):
    """Each tile runs until its own points have escaped."""
    tiles = points.reshape(16, 16, 16, 16).swapaxes(1, 2).reshape(256, 256)
    return lax.map(jax.vmap(benchmark.escape_time), tiles).reshape(16, 16, 16, 16).swapaxes(1, 2).ravel()


@twin
def shuffle_in_place(rows, partners):
    def step(i, order):
        pair = jnp.stack([i, partners[i]])
        return order.at[pair].set(order[pair[::-1]])

    return rows[lax.fori_loop(0, len(partners), step, jnp.arange(len(rows)))]


@twin
def reparametrized_rnn(root, inputs):
    def loss(root):
        transition = root @ root.T / 2000
        return benchmark.linear_recurrence(lambda: transition, inputs)

    return jax.grad(loss)(root)


@twin
def masked_training(head, x, labels, mask):
    (rows,) = jnp.nonzero(mask, size=80, fill_value=1)

    def loss(head, x):
        return (benchmark.token_losses(head, x[rows], labels[rows]) * mask[rows]).sum() / mask.sum()

    return jax.value_and_grad(loss, (0, 1))(head, x)


@twin
def expert_training(params, x):
    """Each expert has room for a quarter more than an even share of the tokens."""
    room = len(x) * 2 // benchmark.EXPERTS * 5 // 4

    def loss(params):
        gates, chosen = benchmark.route(params[0], x)
        hits = chosen == jnp.arange(benchmark.EXPERTS)[:, None, None]
        rows = jax.vmap(lambda hit: jnp.nonzero(hit, size=room, fill_value=len(x))[0])(hits.any(2))
        shares = jnp.take_along_axis((hits * gates).sum(2), rows, 1, mode="fill", fill_value=0)
        y = jax.vmap(benchmark.expert)(x[rows], *params[1:]) * shares[..., None]
        return jnp.square(jnp.zeros_like(x).at[rows].add(y, mode="drop")).mean()

    return jax.grad(loss)(params)


@twin
def one_hot_lookup(table, ids):
    return jnp.zeros_like(table).at[ids].add(jnp.cos(table[ids]))


@twin
def banded_gradient(q, k, v):
    """Each block of 256 queries attends to its own keys and those of the block before."""
    distance = jnp.arange(256, 512)[:, None] - jnp.arange(512)
    shown = (distance >= 0) & (distance < 256) & ((jnp.arange(8) > 0)[:, None, None] | (jnp.arange(512) >= 256))

    def loss(*qkv):
        q, k, v = (x.reshape(8, 256, 4, 64) for x in qkv)
        k, v = (jnp.concatenate([jnp.roll(x, 1, 0), x], 1) for x in (k, v))
        return jnp.square(jax.nn.dot_product_attention(q, k, v, mask=shown[:, None])).mean()

    return jax.grad(loss, (0, 1, 2))(q, k, v)


@twin
def padded_sentences(params, tokens, valid):
    return benchmark.mean_embeddings(params, tokens[:, :64], valid[:, :64])


@twin
def sampling_without_cache(params, tokens):
    def step(i, state):
        tokens, caches = state
        x, written = params["table"][tokens[:, i - 1][:, None]], []

        def attend(cache, q, k, v):
            written.append([old.at[:, i - 1].set(new[0, 0]) for old, new in zip(cache, (k, v))])
            scores = jnp.where(jnp.arange(64) < i, jnp.einsum("hd,hsd->hs", q[0, 0], written[-1][0]) / 8, -jnp.inf)
            return jnp.einsum("hs,hsd->hd", jax.nn.softmax(scores), written[-1][1])

        for weights, cache in zip(params["layers"], caches):
            x = benchmark.transformer_layer(weights, x, functools.partial(attend, cache))
        logits = jnp.einsum("bd,vd->bv", x[:, 0], params["table"])
        return tokens.at[:, i].set(jax.random.categorical(jax.random.fold_in(benchmark.KEY, i), logits / 99)), written

    return lax.fori_loop(1, 64, step, (tokens, [[jnp.zeros((4, 64, 64))] * 2] * 4))[0]
