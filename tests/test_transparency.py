"""Whatever wraps an optimized function, or is wrapped by it, sees what it would see of a jitted one."""

import dataclasses
import functools
import gc
import operator

import jax
import jax.numpy as jnp
import pytest
from helpers import X, assert_close, has_branch, normal, tower
from jax.experimental import hijax

from jaxpasses import explain, optimize, tune
from jaxpasses.testing import assert_equivalent

DECORATORS = {"static": optimize, "dynamic": functools.partial(optimize, dynamic=True), "jit": jax.jit}
ENTRY_POINTS = {
    "call": lambda fun, *args: fun(*args),
    "lower": lambda fun, *args: fun.lower(*args).compile()(*args),
    "trace": lambda fun, *args: fun.trace(*args).lower().compile()(*args),
    "export": lambda fun, *args: jax.export.export(fun)(*args).call(*args),
}


def pick(flag, x):
    return jnp.where(flag, tower(x), x)


@pytest.mark.parametrize("inner", DECORATORS)
@pytest.mark.parametrize("outer", ["static", "dynamic"])
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_transformed_jit_is_not_taken_for_the_jit(entry, outer, inner):
    slope = DECORATORS[outer](jax.grad(DECORATORS[inner](lambda x: x**3)))
    assert ENTRY_POINTS[entry](slope, 2.0) == 12


def test_eval_shape_and_explain_see_a_vmap_of_a_jnp_function():
    norms = optimize(jax.vmap(jnp.linalg.norm))
    assert norms.eval_shape(normal(0, 5, 3)).shape == (5,)
    assert explain(norms)(normal(0, 5, 3)).before.out_avals[0].shape == (5,)


@pytest.mark.parametrize("inner", DECORATORS)
def test_explain_sees_the_function_that_wraps_a_jit(inner):
    cube = DECORATORS[inner](lambda x: x**3)
    assert explain(functools.wraps(cube)(lambda x: cube(x).sum()))(X).before.out_avals[0].shape == ()


@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.parametrize("wrapped", [lambda x: x + 1, optimize(lambda x: x + 1)])
def test_wraps_may_stand_above_it(kind, wrapped):
    doubled = functools.wraps(wrapped)(DECORATORS[kind](lambda x: 2 * wrapped(x)))
    gc.collect()
    assert doubled(1.0) == 4


def test_tune_times_the_function_under_a_wraps(capsys):
    doubled = functools.wraps(lambda: 1 / 0)(optimize(lambda x: 2 * x))
    tune(doubled, budget=0.1)(X)
    assert "jax.jit takes" in capsys.readouterr().err


def test_a_functions_attributes_are_kept():
    def fun(x):
        return x

    fun.pipeline = fun.label = "mine"
    assert optimize(fun).pipeline == optimize(fun).label == "mine"


@pytest.mark.parametrize("unsafe_hash", [False, True])
def test_a_callable_that_changed_is_traced_again(unsafe_hash):
    @dataclasses.dataclass(unsafe_hash=unsafe_hash)
    class Scale:
        factor: float

        def __call__(self, x):
            return x * self.factor

    scale = Scale(2.0)
    assert optimize(scale)(1.0) == 2
    scale.factor = 3.0
    assert optimize(scale)(1.0) == 3


def test_callables_that_jit_refuses_are_refused_alike():
    def generator(x):
        yield x

    with pytest.raises(TypeError, match="generator function"):
        optimize(generator)
    first = optimize(operator.itemgetter(0))
    with pytest.raises(TypeError, match="weak reference"):
        first(X)


def test_a_function_without_a_signature():
    assert optimize(max, static_argnums=(0, 1))(1, 2) == 2


def test_keywords_arrive_in_jits_order():
    def order(decorate):
        seen = []
        decorate(lambda **options: seen.extend(options), static_argnames=["c", "a"])(d=1, c=1, b=1, a=1)
        return seen

    assert order(optimize) == order(jax.jit)


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "n", "donate_argnums": 0}])
def test_tune_and_assert_equivalent_take_a_jitted_function_with_its_options(options):
    head, x = jax.jit(lambda x, n: x[:n] if n < 4 else -x, **options), jnp.ones(4)
    assert all(map(callable, tune(head, budget=0.1)(x, 4)))
    assert_equivalent(head, x, 2)
    assert not x.is_deleted()


def test_a_view_of_a_ref_as_an_argument():
    def fill(view):
        view[...] = jnp.ones(3)

    ref = jax.new_ref(jnp.zeros((2, 3)))
    jax.jit(lambda ref: optimize(fill)(ref.at[1]))(ref)
    assert ref[...].sum(1).tolist() == [0, 3]


@pytest.mark.skipif(not hasattr(hijax, "Box"), reason="later releases have no state whose type can change")
@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_closed_over_state_is_updated(kind, recwarn):
    box = hijax.Box([])

    @DECORATORS[kind]
    def log(x):
        box.set([*box.get(), x.sum()])
        return x + len(box.get())

    assert [log(jnp.ones(n))[0] for n in (1, 2, 3)] == [2, 3, 4]
    assert box.get() == [1, 2, 3]


def test_closed_over_flax_keys_move_on():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def draws(decorate):
        # From JAX 0.11, only a ref can be written under jit.
        needs_ref = jax.__version_info__ >= (0, 11)
        with nnx.var_defaults(hijax=not needs_ref, ref=needs_ref):
            rngs = nnx.Rngs(0)
        draw = decorate(lambda: jax.random.bits(rngs()))
        return [int(draw()) for _ in range(3)]

    assert draws(optimize) == draws(jax.jit) and len(set(draws(optimize))) == 3


def test_a_closed_over_ref_is_updated_and_the_rest_still_gains():
    calls = jax.new_ref(0)

    @optimize(verify=True)
    def counted(flag, x):
        calls[...] += 1
        return pick(flag, x)

    for flag in (False, True):
        assert_close(counted(flag, X), jax.jit(pick)(flag, X))
    assert calls[...] == 2 and has_branch(counted, True, X)
