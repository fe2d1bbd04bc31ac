import census
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import surroundings
from helpers import assert_close, count, find, normal, refusal, rewritten
from jax import lax
from spelled import assert_alike

from jaxpasses import explain, ir, optimize, targets
from jaxpasses.analysis.marks import ONE_KERNEL
from jaxpasses.passes import FuseSmallLoops
from jaxpasses.targets.model import releases

FORCED = FuseSmallLoops(min_gain=0)
MUST_ASK = not releases.compiles_loops_whole(targets.for_platform("cpu"))
MATRICES, VECTORS = normal(0, 200, 3, 3) + 4 * np.eye(3, dtype=np.float32), normal(1, 200, 3)


def filtered(matrices, vectors):
    def step(state, given):
        state = jnp.linalg.solve(given[0], state + given[1])
        return state, state

    return lax.scan(step, jnp.zeros(3), (matrices, vectors))[1]


def nested(matrices, vectors):
    def newton(a, b):
        def step(state):
            return state[0] + 1, lax.cond(b[0] > 0, lambda: jnp.linalg.solve(a, jnp.tanh(state[1])), lambda: b)

        return lax.while_loop(lambda state: state[0] < 2, step, (0, b))[1]

    return lax.map(lambda given: newton(*given), (matrices, vectors))


def counted(matrices, vectors):
    def step(bins, vector):
        return bins.at[(3 * vector).astype(int)].add(vector).at[:2].max(vector[0]), None

    return lax.scan(step, jnp.zeros(5), vectors)[0]


def multiplied(matrices, vectors):
    start = matrices.reshape(-1, 8)[:8] / 8
    return lax.scan(lambda state, _: (jnp.tanh(state.T @ start), None), start, length=100)[0]


def runs_whole(compiled):
    """Whether the entry holds no loop but in such a call, or in the branch for doubtful data."""
    entry = compiled.as_text().partition("\nENTRY")[2]
    return "xla_cpu_small_call" in entry and " while(" not in entry


@pytest.mark.parametrize("fun", [filtered, nested, counted, multiplied])
def test_what_needs_a_library_is_spelled_away(fun):
    fast = optimize(fun, verify=True)
    assert runs_whole(fast.lower(MATRICES, VECTORS).compile())
    assert "FuseSmallLoops" in {
        remark.pass_name for remark in explain(fast)(MATRICES, VECTORS).remarks if remark.applied
    }
    assert_alike(fast(MATRICES, VECTORS), jax.jit(fun)(MATRICES, VECTORS))


@pytest.mark.parametrize("fun", [filtered, nested])
def test_a_singular_matrix_on_any_trip_gives_jits_results(fun):
    fast, plain, matrices = optimize(fun), jax.jit(fun), MATRICES.copy()
    for seed in range(20):
        rng = np.random.default_rng(seed)
        matrices[100] = rng.integers(-5, 6, (3, 2)) @ rng.integers(-3, 4, (2, 3))
        np.testing.assert_array_equal(fast(matrices, abs(VECTORS)), plain(matrices, abs(VECTORS)))


def test_lanes_that_end_apart_hand_out_their_doubts():
    def solved(a, b):
        return lax.while_loop(lambda x: x @ x > 1e-6, lambda x: jnp.linalg.solve(a, x), b)

    fast, plain = optimize(jax.vmap(solved), passes=FORCED, verify=True), jax.jit(jax.vmap(solved))
    matrices, vectors = MATRICES[:4] + np.eye(3, dtype=np.float32), VECTORS[:4]
    assert runs_whole(fast.lower(matrices, vectors).compile())
    assert_alike(fast(matrices, vectors), plain(matrices, vectors))
    matrices[1] = np.arange(9).reshape(3, 3) * np.float32(np.nan)
    assert_alike(fast(matrices, vectors), plain(matrices, vectors))


def test_an_earlier_release_is_asked_and_a_later_one_is_left_to_itself():
    def fun(x):
        return lax.scan(lambda s, _: ([jnp.tanh(a * b) for a, b in zip(s, s[::-1])], None), list(x), length=50)[0]

    x = normal(0, 12, 30)
    assert count(explain(fun)(x).after, "xla_metadata_call") == MUST_ASK
    assert_close(optimize(fun)(x), jax.jit(fun)(x))


def test_the_pass_marks_a_loop_once():
    after = rewritten(FORCED, counted, MATRICES, VECTORS, differentiable=False)
    assert ONE_KERNEL.is_on(find(after, "scan")[0]) and not count(after, "scatter-add")
    refusal(FORCED, lambda *args: ir.evaluate(after, args), MATRICES, VECTORS, differentiable=False)


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("eigh", lambda a: jnp.linalg.eigh(a)[1]),
        ("fft", lambda a: jnp.fft.fft(a).real),
        ("pure_callback", lambda a: jax.pure_callback(np.sin, a, a)),
    ],
)
def test_a_remark_names_what_cannot_be_spelled_away(name, work):
    assert name in refusal(
        FORCED, lambda x: lax.map(lambda a: work(jnp.linalg.inv(a)), x), MATRICES, differentiable=False
    )


def test_large_arrays_and_accelerators_are_left_alone():
    refusal(FORCED, lambda x: lax.map(lambda a: jnp.linalg.inv(a).sum(0), x), normal(0, 2, 500, 3, 3))
    refusal(FORCED, filtered, MATRICES, VECTORS, platform="gpu")


def one_function_for_each_kind_of_equation():
    found = census.equations().values()
    return sorted({name for equations in found for name, _ in census.telling(equations) if "empty" not in name})


@pytest.mark.slow
@pytest.mark.skipif(not MUST_ASK, reason="XLA decides by itself")
@pytest.mark.parametrize("part", range(4))
def test_whatever_is_asked_for_compiles(part):
    names = one_function_for_each_kind_of_equation()[part::4]
    fused = [name for name in names if "FuseSmallLoops" in surroundings.check(surroundings.Case(name, "small_loop"))]
    assert len(fused) > len(names) / 2
