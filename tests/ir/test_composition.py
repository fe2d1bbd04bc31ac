"""`optimize` inside and outside JAX's transformations."""

import firing
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import W, X, assert_close, has_branch, mesh, names, normal, rewritten, tower
from jax import lax
from jax.experimental import checkify, io_callback, jet
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from spelled import assert_alike

import jaxpasses
from jaxpasses import passes
from jaxpasses.passes.spellings.convolutions import layers
from jaxpasses.testing import assert_equivalent

optimize = jaxpasses.optimize(verify=True)


def pick(flag, x):
    return jnp.where(flag, tower(x), x)


def loss(fun):
    return lambda flag, x: (fun(flag, x) ** 2).sum()


def sharded(fun, **options):
    return jax.shard_map(fun, mesh=mesh(), in_specs=(P(), P("i")), out_specs=P("i"), **options)


TRANSFORMS = {
    "jit": jax.jit,
    "optimize": optimize,
    "vmap": lambda f: jax.vmap(f, (None, 0)),
    "vmap_flags": lambda f: lambda flag, x: jax.vmap(f)(flag ^ (x[:, 0] > 0), x),
    "grad": lambda f: jax.grad(loss(f), 1),
    "jvp": lambda f: lambda flag, x: jax.jvp(lambda x: f(flag, x), (x,), (x,)),
    "second_order": lambda f: jax.grad(loss(jax.grad(loss(f), 1)), 1),
    "vmap_grad": lambda f: jax.vmap(jax.grad(loss(f), 1), (None, 0)),
    "scan": lambda f: lambda flag, x: lax.scan(lambda x, p: (f(p, x), None), x, jnp.array([flag, ~flag]))[0],
    "while": lambda f: lambda flag, x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(flag, c[1])), (0, x)),
    "checkpoint": jax.checkpoint,
    "grad_checkpoint": lambda f: jax.grad(loss(jax.checkpoint(f)), 1),
    "shard_map": sharded,
    "unchecked_shard_map": lambda f: sharded(f, check_vma=False),
    "grad_shard_map": lambda f: jax.grad(loss(sharded(f)), 1),
    "checkify": lambda f: lambda *args: checkify.checkify(f, checkify.all_checks)(*args)[1],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_inside_and_outside(name):
    transform = TRANSFORMS[name]
    plain, inside, outside = jax.jit(transform(pick)), jax.jit(transform(optimize(pick))), optimize(transform(pick))
    for flag in (np.True_, np.False_):
        want = plain(flag, X / 8)
        assert_close(inside(flag, X / 8), want)
        assert_close(outside(flag, X / 8), want)


@pytest.mark.parametrize("name", ["jit", "optimize", "vmap", "scan", "while", "checkpoint", "shard_map"])
def test_the_branch_is_made_inside_and_outside(name):
    transform = TRANSFORMS[name]
    assert has_branch(jax.jit(transform(optimize(pick))), np.True_, X)
    assert has_branch(optimize(transform(pick)), np.True_, X)


def test_optimize_of_grad_gains():
    def fun(flag, x):
        return jnp.where(flag, tower(x), x).sum() ** 2

    gradient = optimize(jax.value_and_grad(fun, 1))
    assert "dot_general" not in names(jaxpasses.explain(gradient)(True, X).after)
    for flag in (True, False):
        assert_close(gradient(flag, X / 99), jax.value_and_grad(fun, 1)(flag, X / 99))


@pytest.mark.parametrize("name", ["grad", "jvp", "second_order", "vmap_grad", "grad_shard_map"])
def test_the_passes_run_under_an_outer_derivative(name):
    layer = layers.layer((8, 32, 32, 64), (3, 3, 1, 64))
    kernel = normal(0, *layer.shapes[1])

    def depthwise(flag, x):
        return jnp.tanh(layer.fun(x.reshape(-1, *layer.shapes[0][1:]), kernel)).reshape(x.shape)

    ours, plain = (jax.jit(TRANSFORMS[name](wrap(depthwise))) for wrap in (optimize, jax.jit))
    args = np.True_, normal(1, *layer.shapes[0]) / 9
    assert "feature_group_count = 64" in plain.lower(*args).as_text()
    assert "feature_group_count = 64" not in ours.lower(*args).as_text()
    assert_alike(ours(*args), plain(*args))


@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        jax.checkpoint,
        lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
        lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=5)[0],
    ],
)
def test_a_derivative_keeps_what_it_keeps_under_jit(around):
    def layer(x, w):
        return jnp.tanh(x @ (2 * w)) @ w

    def kept(wrap):
        backward = jax.eval_shape(lambda x, w: jax.vjp(around(wrap(layer)), x, w)[1], X, W)
        return sum(leaf.size for leaf in jax.tree.leaves(backward))

    assert kept(optimize) == kept(jax.jit)


def test_a_tangent_that_is_zero_meets_no_infinity():
    def fun(wrap):
        inner = wrap(lambda x, y: (2 * x, jnp.floor(y), jnp.argmax(x)))
        return lambda x, y: jnp.sqrt(inner(x, jnp.sqrt(y))[1]).sum() + inner(x, y)[0].sum()

    zeros = jnp.zeros(3)
    for derive in (jax.grad, jax.jacfwd):
        got, want = (derive(fun(wrap), (0, 1))(zeros, zeros) for wrap in (optimize, jax.jit))
        assert np.isfinite(want).all()
        assert_close(got, want)


def test_a_nan_in_a_gradient_is_seen_outside():
    def masked(w, flags, x):
        return (jnp.tanh(jnp.tanh(x @ w) @ w).sum(1) * flags).sum()

    fast = jaxpasses.optimize(masked, passes=[passes.SkipZeros(chunk=2, min_gain=0)])
    args = W, np.arange(len(X)) < 3, jnp.asarray(X).at[-1, 0].set(jnp.nan)
    assert_close(jax.jit(jax.grad(fast))(*args), jax.jit(jax.grad(masked))(*args))


def test_an_outer_vmap_never_copies_the_weight_per_lane():
    batched = jax.jit(jax.vmap(optimize(pick)))
    assert "64x128x128" not in batched.lower(X[:, 0] > 0, X).as_text()


def test_vmap_keeps_unbatched_results_and_axis_names():
    def fun(x, shared):
        return lax.psum(x, "lanes") + lax.axis_index("lanes"), shared * 2

    def batch(f):
        return jax.vmap(f, (1, None), (0, None), axis_name="lanes")(X, W)

    assert_close(batch(optimize(fun)), batch(fun))


def test_linear_transpose():
    def fun(x):
        return jnp.cumsum(x @ W)

    cotangent = jnp.ones(X.size) / X.size
    assert_close(jax.linear_transpose(optimize(fun), X)(cotangent), jax.linear_transpose(fun, X)(cotangent))


def test_an_interpreter_we_do_not_know():
    def series(f):
        return jet.jet(f, (1.0,), ((1.0, 0.0),))

    assert_close(series(optimize(jnp.exp)), series(jnp.exp))


def test_custom_derivative_rules_are_kept():
    @jax.custom_vjp
    def backward(x):
        return x

    backward.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))

    @jax.custom_jvp
    def forward(x):
        return x

    forward.defjvp(lambda x, t: (x[0], 5 * t[0]))

    def fun(x):
        return backward(forward(x))

    assert jax.grad(optimize(fun))(1.0) == optimize(jax.grad(fun))(1.0) == 15
    assert jax.grad(lambda x: jax.vmap(optimize(fun))(x).sum())(jnp.ones(2))[0] == 15


def test_closed_over_tracers():
    def fun(decorate):
        return jax.grad(lambda weight: decorate(lambda x: jnp.where(x[0, 0] > 0, tower(x, weight), x).sum())(X))(W)

    assert_close(fun(optimize), fun(jax.jit))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap])
def test_checkifys_automatic_checks_see_inside(wrap):
    def fun(x):
        return jnp.where(x.sum() > 100, jnp.log(tower(x)), x)

    error, _ = checkify.checkify(wrap(optimize(fun)), checkify.nan_checks)(X * 0 - 1)
    assert "nan generated by primitive: log" in error.get()
    error, _ = checkify.checkify(optimize(lambda x, i: x[i]), checkify.index_checks)(X, 100)
    assert "out-of-bounds" in error.get()


def test_checkify_keeps_results_that_are_arguments_or_constants_and_errors_from_before():
    def outer(inner):
        return lambda x: (jnp.log(x - 9), inner(lambda x: (x, 2.0, X, 1 / x))(x), inner(lambda x: x)(x))

    want, got = (checkify.checkify(outer(inner), checkify.all_checks)(X) for inner in (jax.jit, optimize))
    assert got[0].get() == want[0].get() and "log" in got[0].get()
    assert_close(got[1], want[1])


def test_a_users_check_in_a_discarded_arm_still_fires():
    def fun(flag, x):
        y = tower(x)
        checkify.check(y.max() > 2, "too small")
        return jnp.where(flag, tower(y), x)

    for checked in (checkify.checkify(optimize(fun)), optimize(checkify.checkify(fun))):
        assert "too small" in checked(False, X)[0].get()


def test_refs_as_arguments_closed_over_and_local():
    def run(decorate):
        given, captured, constant = jax.new_ref(jnp.array(X)), jax.new_ref(0), jax.new_ref(2.0)

        def fun(flag, ref):
            local = jax.new_ref(ref[...])
            local[0] += constant[...]
            ref[...] = pick(flag, jax.freeze(local))
            captured[...] += 1
            return ref[1]

        compiled = decorate(fun)
        return (
            [compiled(flag, given) for flag in (True, False)],
            given[...],
            captured[...],
            has_branch(compiled, True, given),
        )

    *got, branches = run(optimize)
    assert branches
    assert_close(got, list(run(jax.jit)[:3]))


def test_refs_under_vmap_scan_and_grad():
    def run(decorate):
        @decorate
        def update(flag, ref):
            ref[...] = pick(flag, ref[...])

        def fun(x):
            ref = jax.new_ref(x)
            jax.vmap(update)(x[:, 0] > 0, ref)
            lax.scan(lambda _, flag: (update(flag, ref), None), None, jnp.array([True, False]))
            return (jax.freeze(ref) ** 2).sum()

        return jax.jit(fun)(X), jax.jit(jax.grad(fun))(X)

    assert_close(run(optimize), run(jax.jit))


def test_callbacks_keep_their_order_in_discarded_arms():
    log = []

    def fun(flag, x):
        io_callback(lambda: log.append("first"), None, ordered=True)
        y = tower(x)
        io_callback(lambda y: log.append("second"), None, y, ordered=True)
        jax.debug.callback(lambda: log.append("third"), ordered=True)
        return jnp.where(flag, tower(y), x)

    assert has_branch(optimize(fun), False, X)
    optimize(fun)(False, X).block_until_ready()
    jax.effects_barrier()
    assert [entry for entry in log if entry != "third"] == ["first", "second"] and "third" in log


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.vmap(f, (None, 0))])
def test_sharded_inputs_keep_their_sharding(kind, wrap):
    def fun(flag, x):
        return pick(flag, x), flag * tower(x + 1)

    with jax.set_mesh(mesh(kind)):
        x = jax.device_put(X, NamedSharding(mesh(kind), P("i")))
        fast = jax.jit(wrap(optimize(fun)))
        assert has_branch(fast, True, x)
        for flag in (True, False):
            got, want = fast(flag, x), jax.jit(wrap(fun))(flag, x)
            assert_close(got, want)
            assert all(a.sharding.is_equivalent_to(b.sharding, 2) for a, b in zip(got, want))


@pytest.mark.parametrize("check_vma", [True, False])
def test_collectives_stay_above_a_per_device_branch(check_vma):
    def body(_, x):
        shifted = lax.ppermute(tower(x), "i", [(i, (i + 1) % 4) for i in range(4)])
        return jnp.where(lax.axis_index("i") % 2 == 0, tower(shifted + lax.psum(x, "i")), x)

    fun = sharded(body, check_vma=check_vma)
    assert has_branch(optimize(fun), 0, X)
    assert_close(optimize(fun)(0, X), jax.jit(fun)(0, X))


def test_an_inner_strict_function_stays_strict():
    inner = jaxpasses.optimize(lambda flag, x: flag * tower(x), strict=True)
    assert jnp.isnan(optimize(lambda flag, x: inner(flag, x) + 1)(False, X * np.nan)).all()


def test_high_level_primitives_and_random_keys():
    def fun(flag, key, x):
        found = jnp.searchsorted(jnp.sort(tower(x)[0]), 0.1) + jnp.nonzero(x[0] > 0, size=3)[0]
        return jnp.where(flag, found, 0), jnp.where(flag, jax.random.fold_in(key, found[0]), key)

    for flag in (True, False):
        jaxpasses.testing.assert_equivalent(fun, flag, jax.random.key(0), X)
    assert has_branch(optimize(fun), True, jax.random.key(0), X)


def test_64_bit_types():
    with jax.enable_x64():
        jaxpasses.testing.assert_equivalent(lambda n, x: (n > 2**40) * tower(x), np.int64(2**41), np.float64(X))


def in_a_loop(step):
    return lambda p, x, call: lax.fori_loop(0, 3, lambda _, x: step(p, x, call), x)


def called_before_the_loop(p, x, call):
    y = call(x)
    return lax.fori_loop(0, 3, lambda _, x: jnp.where(p, tower(jnp.where(~p & (x > 0), y, x)), x), x)


def overwritten_in_a_second_cond(write):
    def fun(p, x, call):
        ref = jax.new_ref(x)
        lax.cond(p, lambda: write(ref, ..., call(x)), lambda: None)
        lax.cond(p, lambda: jax.ref.set(ref, ..., x + 1), lambda: None)
        return ref[...]

    return fun


def restacked(p, x, call):
    return lax.fori_loop(0, 2 + p, lambda _, s: jnp.stack([s[0] + 1, call(s[1])]), jnp.stack([x, x]))[0]


@pytest.mark.parametrize(
    "fun",
    [
        lambda p, x, call: jnp.where(p, tower(jnp.where(p, x, call(x))), x),
        lambda p, x, call: jnp.where(p, x, p * tower(call(x))),
        lambda p, x, call: lax.cond(p, lambda y: x, lambda y: y, lax.cond(p, call, tower, x)),
        in_a_loop(lambda p, x, call: lax.cond(p, lambda y: y, lambda y: x + 1, call(x))),
        restacked,
        lambda p, x, call: jnp.where(p, tower(jnp.where(~p & (x > 0), call(x), x)), x),
        lambda p, x, call: lax.cond(p, tower, lambda y: x, jnp.where(~p & (x > 0), call(x), tower(x))),
        called_before_the_loop,
        overwritten_in_a_second_cond(jax.ref.set),
        overwritten_in_a_second_cond(jax.ref.addupdate),
        lambda p, x, call: jnp.where(p, tower(jnp.where(jnp.where(p, False, x > 1) & (x > 0), call(x), x)), x),
        lambda p, x, call: lax.cond(p, lambda: jnp.where(p, 0, 2) * call(x).astype(int), lambda: x.astype(int)),
        lambda p, x, call: lax.cond(p, lambda: jnp.where(p, False, x > 1) & (call(x) > 0), lambda: x > 0),
        lambda p, x, call: jnp.where(jnp.where((p > 1) | (p < 0), x > 1, False), call(x), x),
    ],
)
def test_a_pure_callback_runs_although_its_result_is_never_chosen(fun):
    def counts(decorate):
        calls = []
        compiled = decorate(lambda p, x: fun(p, x, lambda y: jax.pure_callback(lambda y: calls.append(1) or y, y, y)))
        return [(jax.block_until_ready(compiled(flag, X)), len(calls))[1] for flag in (True, False)]

    assert counts(optimize) == counts(jax.jit) != [0, 0]


@pytest.mark.parametrize("second, is_merged", [(jax.ref.set, False), (jax.ref.addupdate, True)])
def test_conds_merge_unless_the_second_overwrites_a_callbacks_result(second, is_merged):
    def fun(p, x):
        ref = jax.new_ref(x)
        lax.cond(p, lambda: jax.ref.set(ref, ..., jax.pure_callback(lambda y: y, x, x)), lambda: None)
        lax.cond(p, lambda: second(ref, ..., x + 1), lambda: None)
        return ref[...]

    after = jaxpasses.explain(fun)(True, X).after
    assert sum(eqn.primitive.name == "cond" for eqn in after.eqns) == (1 if is_merged else 2)
    assert_close(optimize(fun)(True, X), jax.jit(fun)(True, X))


@pytest.mark.parametrize("scope", ["padding", "kv_cache", "all_lanes", "flagged_lanes", "attention_window"])
def test_a_users_named_scope_turns_no_pass_off(scope):
    for name in ("CompactLanes", "WindowAttention", "TransposeKVCache"):
        one, fun = firing.PROGRAMS[name]
        looped = jax.named_scope(scope)(lambda level, x, fun=fun: lax.map(lambda x: fun(level, x), x[None]))
        assert rewritten(one, jax.named_scope(scope)(fun), *firing.ARGS) and rewritten(one, looped, *firing.ARGS)


@pytest.mark.parametrize("cases", [2, 3])
@pytest.mark.parametrize("lanes", [(), (64, 1)])
@pytest.mark.parametrize("index", [np.uint32(2**32 - 1), np.uint32(2**31), np.int8(-3), np.uint8(200)])
def test_an_index_out_of_range_takes_the_nearest_case(index, lanes, cases):
    def fun(which, x):
        which = jnp.broadcast_to(which, x.shape)
        return lax.select_n(which, *[x, tower(x), -x][:cases]), lax.select_n(which, *[x, x, x.at[3].set(0)][-cases:])

    eager = [passes.FunctionalizeConds(min_gain=0), passes.CompactLanes(min_gain=0), passes.NarrowSelects(min_gain=0)]
    assert_equivalent(fun, np.full(lanes, index), X, passes=eager)
