"""Programs from other people's libraries, as their documentation would have you write them."""

import functools
import os

import jax
import jax.numpy as jnp
from jax import lax

from workloads import benchmark
from workloads.benchmark import KEY, Workload, random

os.environ.setdefault("KERAS_BACKEND", "jax")

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def keys(count):
    return jax.random.split(KEY, count)


def _descend(loss, params, optimizer, batches):
    import optax

    def step(carry, batch):
        updates, state = optimizer.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return Workload(lambda params, xs: lax.scan(step, (params, optimizer.init(params)), xs)[0][0], (params, batches))


@program
def flax_convnet_with_dropout():
    import flax.linen as nn
    import optax

    pool = functools.partial(nn.max_pool, window_shape=(2, 2), strides=(2, 2))
    model = nn.Sequential([nn.Conv(16, (3, 3)), nn.leaky_relu, pool, nn.Dropout(0.1, deterministic=False), nn.Dense(4)])
    images = random(2, 16, 24, 24, 3)

    def loss(params, x):
        return jnp.square(model.apply(params, x, rngs={"dropout": KEY})).mean()

    return _descend(loss, jax.jit(model.init)(KEY, images[0]), optax.sgd(0.1), images)


@program
def flax_lstm_with_lengths():
    import flax.linen as nn

    model, x = nn.RNN(nn.LSTMCell(64), return_carry=True), random(32, 40, 16)

    def loss(params, x, lengths):
        return jnp.square(model.apply(params, x, seq_lengths=lengths)[0][1]).sum()

    return Workload(jax.grad(loss), (jax.jit(model.init)(KEY, x), x, jnp.arange(32) + 5))


@program
def flax_nnx_causal_attention():
    from flax import nnx

    graph, state = nnx.split(nnx.MultiHeadAttention(4, 64, decode=False, rngs=nnx.Rngs(0)))

    def loss(state, x):
        return jnp.square(nnx.merge(graph, state)(x, mask=nnx.make_causal_mask(x[..., 0]))).mean()

    return Workload(lambda state, x: jax.grad(loss)(state, x)["query"], (state, random(8, 64, 64)))


program(benchmark.flax_decode)


@program
def equinox_mlp():
    import equinox as eqx
    import optax

    params, rest = eqx.partition(eqx.nn.MLP(32, 32, 256, 2, jax.nn.elu, key=KEY), eqx.is_array)

    def loss(params, x):
        return jnp.square(jax.vmap(eqx.combine(params, rest))(x) - x).mean()

    return _descend(loss, params, optax.sgd(0.1, momentum=0.9), random(8, 64, 32))


@program
def equinox_gru_with_resets():
    import equinox as eqx

    def run(cell, xs, resets):
        return lax.scan(lambda h, x: (cell(x[0], jnp.where(x[1], 0, h)), None), jnp.zeros(64), (xs, resets))[0]

    args = eqx.nn.GRUCell(16, 64, key=KEY), random(32, 50, 16), random(32, 50) > 1.5
    return Workload(jax.grad(lambda *args: jax.vmap(run, (None, 0, 0))(*args).sum()), args)


program(benchmark.optax_multisteps)


@program
def optax_apply_if_finite():
    import optax

    optimizer = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9)), 3)
    return _descend(lambda w, x: benchmark.layers(x, w).var(), random(256, 256) / 16, optimizer, random(8, 32, 256))


@program
def optax_ctc_loss():
    import optax

    def loss(logits, labels):
        return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape)).mean()

    return Workload(jax.grad(loss), (random(16, 60, 20), jax.random.randint(KEY, (16, 12), 1, 20)))


def _ode(solver, y0, matrix, **options):
    import diffrax

    term, control = diffrax.ODETerm(lambda t, y, m: jnp.tanh(m @ y) - y), diffrax.PIDController(1e-5, 1e-6)
    return diffrax.diffeqsolve(term, solver, 0.0, 3.0, 0.1, y0, matrix, stepsize_controller=control, **options).ys


@program
def diffrax_batched_ode():
    import diffrax

    solve = functools.partial(_ode, diffrax.Tsit5(), saveat=diffrax.SaveAt(ts=jnp.linspace(0, 3, 50)))
    return Workload(jax.vmap(solve, (0, None)), (random(64, 32), random(32, 32) / 8))


@program
def diffrax_stiff():
    """Robertson's reactions, for 64 rates, with an implicit solver."""
    import diffrax

    def rates(t, y, k):
        slow, medium, fast = k * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return jnp.stack([medium - slow, slow - medium - fast, fast])

    def solve(k):
        control = diffrax.PIDController(rtol=1e-4, atol=1e-7)
        term, start = diffrax.ODETerm(rates), jnp.array([1.0, 0, 0])
        return diffrax.diffeqsolve(term, diffrax.Kvaerno5(), 0, 100, 1e-4, start, k, stepsize_controller=control).ys

    return Workload(jax.vmap(solve), (jnp.linspace(0.03, 0.05, 64),))


@program
def diffrax_gradient():
    import diffrax

    return Workload(jax.grad(lambda *args: _ode(diffrax.Bosh3(), *args).sum(), 1), (random(64), random(64, 64) / 8))


@program
def optimistix_least_squares():
    import optimistix

    times = jnp.linspace(0, 2, 200)

    def fit(data):
        def residuals(p, _):
            return p[0] * jnp.exp(-p[1] * times) + p[2] - data

        solver = optimistix.LevenbergMarquardt(1e-4, 1e-4)
        return residuals(optimistix.least_squares(residuals, solver, jnp.ones(3), throw=False).value, None) + data

    return Workload(jax.vmap(fit), (2 * jnp.exp(-2 * times) + random(32, 200) / 50,))


@program
def optimistix_newton():
    import optimistix

    def root(target, matrix):
        def gap(y, _):
            return y + jnp.tanh(matrix @ y) - target

        return optimistix.root_find(gap, optimistix.Newton(1e-5, 1e-5), jnp.zeros(32), throw=False).value

    return Workload(jax.vmap(root, (0, None)), (random(16, 32), random(32, 32) / 16))


def _regression(x, y):
    import numpyro
    import numpyro.distributions as dist

    weights = numpyro.sample("weights", dist.Normal().expand([x.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


@program
def numpyro_variational_inference():
    from numpyro import infer, optim

    data = random(1000, 16), random(1000) > 0
    svi = infer.SVI(_regression, infer.autoguide.AutoNormal(_regression), optim.Adam(0.05), infer.Trace_ELBO())

    def fun(state, *data):
        return lax.scan(lambda state, _: svi.stable_update(state, *data), state, length=50)[1]

    return Workload(fun, (svi.init(KEY, *data), *data))


def _log_density(w):
    return jax.nn.log_sigmoid(random(500, 16) @ w).sum() - w @ w / 2


@program
def numpyro_nuts():
    from numpyro.infer import hmc

    start, sample = hmc.hmc(lambda w: -_log_density(w), algo="NUTS")
    states = jax.jit(jax.vmap(lambda key: start(jnp.zeros(16), 0, step_size=0.02, rng_key=key)))(keys(8))
    return Workload(lambda states: jax.vmap(sample)(states).z, (states,))


def _chains(sampler, steps):
    def chain(key, position):
        def step(state, key):
            return sampler.step(key, state)[0], None

        return lax.scan(step, sampler.init(position), jax.random.split(key, steps))[0].position

    return Workload(jax.vmap(chain), (keys(8), random(8, 16) / 10))


@program
def blackjax_nuts():
    import blackjax

    return _chains(blackjax.nuts(_log_density, 0.02, jnp.ones(16)), 2)


@program
def blackjax_mala():
    import blackjax

    return _chains(blackjax.mala(_log_density, 1e-3), 30)


def _brax(name, backend):
    from brax import envs

    env = envs.create(name, backend=backend, batch_size=32, episode_length=100)

    def fun(state, actions):
        return lax.scan(lambda state, action: (env.step(state, action), None), state, actions)[0].obs

    return Workload(fun, (jax.jit(env.reset)(KEY), random(3, 32, env.action_size) / 4))


@program
def brax_pendulum():
    return _brax("inverted_pendulum", "generalized")


@program
def brax_hopper():
    return _brax("hopper", "spring")


def _gymnax(name):
    import gymnax

    return benchmark.rollout(*gymnax.make(name), steps=30, lanes=128)


program(benchmark.cartpole)


@program
def gymnax_breakout():
    return _gymnax("Breakout-MinAtar")


@program
def gymnax_four_rooms():
    return _gymnax("FourRooms-misc")


@program
def craftax_8_worlds():
    return benchmark.rollout(*benchmark.craftax(), steps=5, lanes=8)


@program
def pgx_othello():
    import pgx
    from pgx.experimental import auto_reset

    env = pgx.make("othello")

    def step(state, key):
        action = jax.random.categorical(key, jnp.where(state.legal_action_mask, 0.0, -1e9))
        return auto_reset(env.step, env.init)(state, action, key)

    def fun(states, keys):
        return lax.scan(lambda states, keys: (jax.vmap(step)(states, keys), None), states, keys)[0]

    return Workload(fun, (jax.jit(jax.vmap(env.init))(keys(128)), keys((20, 128))))


def _keras(model, call, *inputs):
    import keras

    def fun(weights, *inputs):
        with keras.StatelessScope(state_mapping=list(zip(model.variables, weights))):
            return call(dict(zip(["token_ids", "padding_mask", "segment_ids"], inputs)))

    return Workload(fun, ([variable.value for variable in model.variables], *inputs))


_SIZES = {"vocabulary_size": 500, "num_layers": 2, "num_heads": 4, "hidden_dim": 128, "intermediate_dim": 256}


@program
def keras_hub_gpt2():
    import keras
    from keras_hub import models

    keras.utils.set_random_seed(0)
    model = models.GPT2CausalLM(models.GPT2Backbone(**_SIZES, max_sequence_length=128), preprocessor=None)
    model.compile(sampler="greedy")
    given = jnp.broadcast_to(jnp.arange(128) < 9, (4, 128))
    return _keras(model, model.generate_step, jax.random.randint(KEY, given.shape, 0, 500) * given, given)


@program
def keras_hub_bert():
    from keras_hub import models

    model, tokens = models.BertBackbone(**_SIZES), jax.random.randint(KEY, (8, 64), 0, 500)
    return _keras(model, model, tokens, jnp.arange(64) < 8 * jnp.arange(1, 9)[:, None], 0 * tokens)
