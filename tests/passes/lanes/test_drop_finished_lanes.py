import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, assert_close, find, normal, refusal, rewritten
from jax import lax
from jax.experimental.ode import odeint

from jaxpasses import explain, ir, optimize, passes
from jaxpasses.passes import DEFAULT, DropFinishedLanes, FuseSmallLoops

DROP = DropFinishedLanes(chunk=3)
X, W = normal(0, 16, 4), normal(1, 4, 4) / 2
# All alike, none at all, one straggler, and a long tail.
TRIPS = [np.full(16, 5), np.zeros(16), np.eye(16)[7] * 40 + 1, np.arange(16)[::-1] ** 2 % 37]
INPUTS = [(X, trips.astype(np.int32)) for trips in TRIPS]


def iterate(x, trips):
    return lax.fori_loop(0, trips, lambda i, y: jnp.tanh(y @ W + x) + i % 2, x)


def random_walk(x, trips):
    def step(state):
        key, use = jax.random.split(state[0])
        return key, state[1] @ W + jax.random.normal(use, x.shape), state[2] + 1

    return lax.while_loop(lambda state: state[2] < trips, step, (jax.random.key(trips), x, 0))


def logged(x, trips):
    def step(i, state):
        return state[0] @ W, state[1].at[i].set(state[0][0]).at[i + 2].add(state[1][i - 1])

    return lax.fori_loop(0, trips, step, (x, jnp.zeros(30)))


SPELLINGS = {
    "counted": jax.vmap(iterate),
    "lanes_last": lambda x, trips: jax.vmap(iterate, (1, 0), 1)(x.T, trips),
    "random": jax.vmap(random_walk),
    "logged": jax.vmap(logged),
    "nested_vmaps": jax.vmap(lambda x, trips: jax.vmap(iterate, (None, 0))(x, trips + jnp.arange(2))),
    "nested_loops": jax.vmap(lambda x, trips: lax.fori_loop(0, trips // 4, lambda i, y: iterate(y, i + trips % 3), x)),
}


def widths(jaxpr):
    return {ir.shape(dot.outvars[0])[0] for dot in find(jaxpr, "dot_general")}


@pytest.mark.parametrize("name", SPELLINGS)
def test_two_copies_of_the_body_serve_every_width(name):
    after = rewritten(DROP, SPELLINGS[name], *INPUTS[0], differentiable=False)
    assert widths(after) == {16, 3} and len(find(after, "dot_general")) == 2
    assert_agree(DROP, SPELLINGS[name], *INPUTS, differentiable=False)


@pytest.mark.parametrize("wanted, kept", [(0, set()), (1, {"sin"}), (2, {"sin", "cos"}), (3, {"sin", "cos"})])
def test_a_carry_that_nothing_depends_on_is_not_computed(wanted, kept):
    def with_statistics(x, trips):
        def step(_, state):
            y, first, second, _ = state
            return jnp.tanh(y @ W), first + jnp.sin(y), second + jnp.cos(first), second

        return lax.fori_loop(0, trips, step, (x,) * 4)[wanted]

    after = rewritten(DROP, jax.vmap(with_statistics), *INPUTS[0], differentiable=False)
    assert 3 in widths(after) and {name for name in ("sin", "cos") if find(after, name)} == kept
    assert_agree(DROP, jax.vmap(with_statistics), *INPUTS, differentiable=False)


def test_equal_counters_write_one_column():
    fun = jax.vmap(lambda trips: lax.fori_loop(0, trips, lambda i, log: log.at[i].set(i * 2), jnp.zeros(30, int)))
    unfused = optimize(fun, passes=[one for one in DEFAULT if not isinstance(one, FuseSmallLoops)])
    scatters = find(explain(unfused)(INPUTS[3][1]).after, "scatter")
    assert [ir.size(eqn.invars[1]) for eqn in scatters] == [1]
    assert_close(optimize(fun)(INPUTS[3][1]), fun(INPUTS[3][1]))


def halvings(n):
    """It ends only for n >= 1."""
    return lax.while_loop(lambda state: state[0] != 1, lambda state: (state[0] // 2, state[1] + 1), (n, 0))[1]


@pytest.mark.parametrize(
    "fun",
    [
        lambda n: lax.cond(n > 0, halvings, lambda n: -1, n),
        lambda n: jnp.where(~(n > 0), -1, halvings(n)),
        lambda n: (lambda count: jnp.where(n <= 0, -1, (count + jnp.zeros(3, int)).max()))(halvings(n)),
        lambda n: lax.switch(jnp.sign(n) + 1, [lambda n: -1, lambda n: -1, halvings], n),
    ],
)
def test_lanes_that_take_the_other_branch_never_enter(fun):
    numbers = np.int32([8, 0, 5, -3])
    assert any("do not enter" in remark.message for remark in explain(jax.vmap(fun))(numbers).remarks)
    np.testing.assert_array_equal(optimize(jax.vmap(fun))(numbers), [3, -1, 2, -1])


def test_lanes_whose_result_is_read_elsewhere_do_enter():
    def run(use):
        return lambda n: use(n, jax.vmap(halvings)(n))

    for use in (
        lambda n, count: jnp.where(n > 4, count, 0) + count,
        lambda n, count: jnp.where(n > 4, count[::-1], 0),
        lambda n, count: jnp.where(n > 4, count - count.sum(), 0),
        lambda n, count: jnp.where(count > 2, count, 0),
        lambda n, count: jnp.where(n > 4, count, -count),
    ):
        refusal(DropFinishedLanes(), run(use), np.int32([8, 1, 5, 3]))


def test_refusals():
    def noisy(x, trips):
        return lax.fori_loop(0, trips, lambda _, y: y + jax.pure_callback(np.sin, y, y, vmap_method="expand_dims"), x)

    def centred(x, trips):
        return lax.fori_loop(0, trips, lambda _, y: y - lax.pmean(y, "lanes"), x)

    assert "has an effect" in refusal(DROP, jax.vmap(noisy), *INPUTS[0])
    assert "may mix them" in refusal(DROP, jax.vmap(centred, axis_name="lanes"), *INPUTS[0])
    assert "communication" in refusal(DROP, SPELLINGS["counted"], *INPUTS[0], device_count=2)


def test_a_barrier_stays_in_the_loop():
    def held(x, trips):
        def step(_, y):
            y, w = lax.optimization_barrier((jnp.tanh(y), W))
            return y @ w + x

        return lax.fori_loop(0, trips, step, x)

    barriers = find(rewritten(DROP, jax.vmap(held), *INPUTS[0]), "optimization_barrier")
    assert {(16, 4), (3, 4)} <= {ir.shape(eqn.invars[0]) for eqn in barriers}
    assert_agree(DROP, jax.vmap(held), *INPUTS)


def ode(rate):
    return odeint(
        lambda y, t: jnp.stack([rate * y[1], -rate * y[0]]), jnp.ones(2), jnp.arange(3.0), rtol=1e-5, atol=1e-6
    )


def with_equinox(rate):
    """Some lanes reach the limit of steps."""
    internal = pytest.importorskip("equinox.internal", exc_type=ImportError)

    def step(state):
        return state[0] + 1, state[1].at[state[0]].set(jnp.sin(rate * state[0]))

    options = {"max_steps": 20, "kind": "lax", "buffers": lambda state: state[1]}
    return internal.while_loop(lambda state: state[0] < rate**2 / 2, step, (0, jnp.zeros(40)), **options)


def with_diffrax(rate):
    diffrax = pytest.importorskip("diffrax", exc_type=ImportError)
    term, control = diffrax.ODETerm(lambda t, y, _: rate * jnp.stack([y[1], -y[0]])), diffrax.PIDController(1e-5, 1e-6)
    options = {"saveat": diffrax.SaveAt(ts=jnp.arange(3.0)), "throw": False}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 2, 0.1, jnp.ones(2), stepsize_controller=control, **options).ys


def with_optimistix(rate):
    optimistix = pytest.importorskip("optimistix", exc_type=ImportError)
    solver = optimistix.Newton(1e-5, 1e-5)
    return optimistix.root_find(lambda y, _: y**3 + y - rate**4, solver, jnp.ones(2), throw=False).value


@pytest.mark.parametrize("solve", [ode, with_equinox, with_diffrax, with_optimistix])
def test_libraries(solve):
    rates = np.float32(np.linspace(0.2, 3, 12) ** 2)
    chosen = [DROP if isinstance(one, DropFinishedLanes) else one for one in passes.DEFAULT]
    fast = optimize(jax.vmap(solve), passes=chosen, verify=True)
    assert any("runs only those" in remark.message for remark in explain(fast)(rates).remarks)
    assert_close(fast(rates), jax.jit(jax.vmap(solve))(rates))
