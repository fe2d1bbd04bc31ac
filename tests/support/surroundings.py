"""A function from the census or an example of a spelling, in one of the surroundings on which the passes act."""

import dataclasses

import cases
import census
import jax
import jax.numpy as jnp
import numpy as np
import spelled
from helpers import assert_close, mesh
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType

from jaxpasses import optimize

LANES = 6
GENERATORS = ["threefry2x32", "rbg", "unsafe_rbg"]
WEIGHT = np.cos(np.arange(64, dtype=np.float32)).reshape(8, 8)
# On a NaN these loop for ever under jit too, or give arbitrary values.
_NEEDS_SANE_DATA = ("jax.random", "jax.scipy", "jax.lax.linalg", "jax.numpy.linalg", "jax.lax.random", "qr", "reflect")
_REJECTING = ("binomial", "multinomial")


def last_rows(fun, lanes, ids):
    return [x[-1:] if x.ndim else x for x in fun(*(x[0] for x in lanes))]


def some_lanes(fun, lanes, ids):
    return [x[ids[:2]] for x in jax.vmap(fun)(*lanes)]


def flagged_lanes(fun, lanes, ids):
    return jax.vmap(lambda flag, *own: [jnp.where(flag, x, jnp.zeros_like(x)) for x in fun(*own)])(ids < 2, *lanes)


def one_flag(fun, lanes, ids):
    return [jnp.where(ids[0] > 2, x, jnp.zeros_like(x)) for x in fun(*(x[0] for x in lanes))]


def _summary(fun, own):
    """Eight numbers, which are not finite if any of the function's are not."""
    return jnp.resize(jnp.concatenate([jnp.real(x).astype(jnp.float32).ravel() for x in fun(*own)] + [WEIGHT[0]]), 8)


def scheduled_scan(fun, lanes, ids):
    def step(state, own):
        return jnp.where(_summary(fun, own)[0] > 0.5, jnp.tanh(state @ WEIGHT), state), None

    return lax.scan(step, WEIGHT[0], lanes)[0]


def _uneven_loop(pull, fun, lanes, ids):
    def lane(trips, *own):
        def step(state):
            i, x = state
            return i + 1, jnp.tanh(x @ WEIGHT / 4 + pull(x + jnp.asarray(WEIGHT)[i]) + _summary(fun, own))

        return jnp.where(trips != 3, lax.while_loop(lambda state: state[0] < trips, step, (0, WEIGHT[0]))[1], 0)

    return jax.vmap(lane, axis_name="lanes")(ids, *lanes)


def uneven_loop(fun, lanes, ids):
    return _uneven_loop(jnp.sin, fun, lanes, ids)


def loop_with_a_collective(fun, lanes, ids):
    return _uneven_loop(lambda x: lax.pmean(x, "lanes") + lax.pmax(x, "lanes"), fun, lanes, ids)


def small_loop(fun, lanes, ids):
    """With a carry and an operand that XLA finds to be dead."""

    def step(state, own):
        total, idle = state
        results = lax.cond(total[0] < 99, lambda: fun(*own), lambda: [jnp.zeros_like(x) for x in fun(*own)])
        return (total + 1 + 0 * ids[:1], idle + ids), results

    return lax.scan(step, (ids[:1], ids), lanes)[1]


def guarded_sum(fun, lanes, ids):
    rows = jnp.tanh(jax.vmap(lambda *own: _summary(fun, own))(*lanes) @ WEIGHT)
    total = (rows * (ids < 2)[:, None]).sum(0)
    return jnp.where(jnp.isfinite(total).all(), total, -1)


_ALL = last_rows, some_lanes, flagged_lanes, one_flag, scheduled_scan, uneven_loop, loop_with_a_collective, guarded_sum
SURROUNDINGS = {one.__name__: one for one in (*_ALL, small_loop)}


@dataclasses.dataclass(frozen=True)
class Case:
    function: str
    surrounding: str
    generator: str = "threefry2x32"
    # A number that stands in one place of each float operand, in a lane that is mostly discarded.
    odd: float | None = None
    has_mesh: bool = False


def _operands(name, seed, generator):
    if name in spelled.EXAMPLES:
        # Small whole numbers give sums that no order rounds.
        return [np.round(x) / 4 for x in spelled.arguments(spelled.EXAMPLES[name][1], seed=seed)]
    return census.functions()[name].operands(seed, generator)


def spelling_examples():
    return st.builds(Case, st.sampled_from(list(spelled.EXAMPLES)), st.sampled_from(list(SURROUNDINGS)))


@st.composite
def drawn(draw):
    names = sorted(name for name in census.functions() if "empty" not in name)
    # Few functions draw, but they alone have keys.
    function = draw(st.sampled_from(names) | st.sampled_from([name for name in names if name.startswith("jax.random")]))
    odd = None if function.startswith(_NEEDS_SANE_DATA) else draw(st.sampled_from([None, np.nan, np.inf, -0.0]))
    # With a batch of `rbg` keys, a lane's draws change while the others retry, and jit's own loop may never end.
    generators = GENERATORS[:1] if function.endswith(_REJECTING) else GENERATORS
    surrounding, generator = draw(st.sampled_from(list(SURROUNDINGS))), draw(st.sampled_from(generators))
    return Case(function, surrounding, generator, odd, draw(st.sampled_from([False] * 4 + [True])))


def _plain(fun):
    def arrays(*operands):
        leaves = [jnp.asarray(x) for x in jax.tree.leaves(fun(*operands))]
        return [jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in leaves]

    return arrays


def check(case):
    """Returns the names of the passes that changed the program."""
    one = spelled.EXAMPLES[case.function][1] if case.function in spelled.EXAMPLES else census.functions()[case.function]
    lanes = [
        jnp.stack(each) for each in zip(*(_operands(case.function, seed, case.generator) for seed in range(LANES)))
    ]
    if case.odd is not None:
        lanes = [x.at[3, 0].set(case.odd) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in lanes]
    ids = np.array([4, 1, 0, 5, 3, 2], np.int32)

    def fun(lanes, ids):
        return SURROUNDINGS[case.surrounding](_plain(one.fun), lanes, ids)

    with jax.set_mesh(mesh(AxisType.Explicit, (1,)) if case.has_mesh else None), cases.changes() as changed:
        try:
            want = jax.block_until_ready(jax.jit(fun)(lanes, ids))
        except Exception:  # JAX itself cannot batch or run it.
            return changed
        assert_close(optimize(fun, passes=cases.Case([]).passes, verify=True)(lanes, ids), want)
    return changed
