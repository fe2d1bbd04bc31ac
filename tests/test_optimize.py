"""`optimize` stands in for `jax.jit`."""

import dataclasses
import functools
import gc
import inspect
import warnings
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import W, X, assert_close, has_branch, mesh, tower
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpasses
from jaxpasses import ir, optimize, passes
from jaxpasses.testing import assert_equivalent


def pick(flag, x, weight=W):
    """Either a tower or nothing."""
    return jnp.where(flag, tower(x, weight), x)


@pytest.mark.parametrize("decorate", [optimize, optimize(), optimize(verify=True, strict=True)])
def test_compiles_a_branch_and_agrees_with_jit(decorate):
    fast = decorate(pick)
    assert has_branch(fast, True, X)
    assert not has_branch(jax.jit(pick), True, X)
    for flag in (True, False):
        assert_close(fast(flag, X), jax.jit(pick)(flag, X))


def test_is_a_real_jit_with_the_functions_name():
    fast = optimize(pick)
    assert type(fast) is type(jax.jit(pick))
    assert (fast.__name__, fast.__doc__) == ("pick", pick.__doc__)
    assert list(inspect.signature(fast).parameters) == ["flag", "x", "weight"]
    assert "jit_pick" in fast.lower(True, X).as_text()


def test_traces_and_rewrites_once_per_signature():
    events = []

    def spy(jaxpr, context):
        events.append("pass")
        return jaxpr

    fast = optimize(lambda x: events.append("trace") or x + 1, passes=[spy])
    for x in (X, X, W, W):
        fast(x)
    assert events == ["trace", "pass"] * 2


def test_optimizing_a_function_again_reuses_its_code_until_the_cache_is_cleared():
    traces = []

    def fun(x):
        traces.append(x)
        return x + len(traces)

    assert [optimize(fun)(0) for _ in range(3)] == [1, 1, 1]
    fast = optimize(fun)
    fast.clear_cache()
    assert (fast(0), optimize(fun, strict=True)(0)) == (2, 3)


def test_a_dropped_function_is_freed():
    def fun(flag, x):
        return pick(flag, x)

    fast, alive = optimize(fun), weakref.ref(fun)
    del fun
    fast(True, X)
    del fast
    gc.collect()
    assert alive() is None


def test_pickles_as_jit_does():
    optimize(pick)(True, X)  # The default passes must keep nothing from a run.
    assert_close(
        cloudpickle.loads(cloudpickle.dumps(optimize(lambda *args: pick(*args))))(True, X), jax.jit(pick)(True, X)
    )


def test_pytrees_keywords_and_weak_types():
    def fun(tree, *, scale):
        return {"out": [pick(tree["flag"], tree["x"]) * scale, None], "weak": scale + 1, "python": 2.0}

    assert_equivalent(fun, {"flag": True, "x": X}, scale=3.0)
    result = optimize(fun)({"flag": False, "x": X}, scale=3.0)
    assert result["weak"].weak_type and result["python"].weak_type and result["out"][1] is None


def test_pytree_that_validates_its_leaves():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Checked:
        value: jax.Array

        def __post_init__(self):
            assert isinstance(self.value, jax.Array)

    assert optimize(lambda c: Checked(c.value + 1))(Checked(jnp.ones(()))).value == 2


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1}, {"static_argnums": [1]}, {"static_argnames": "n"}, {"static_argnames": ["n"]}]
)
def test_static_arguments(options):
    fast = optimize(lambda x, n: x[:n] if n > 1 else x, **options)
    assert fast(X, 3).shape == fast(X, n=3).shape == (3, 128)


def test_static_arguments_given_as_any_iterable():
    def fun(start, stop, x):
        return x[start:stop]

    once_only = [{"static_argnums": iter([0, 1])}, {"static_argnames": iter(["start", "stop"])}]
    for options in [*once_only, *({"static_argnums": np.arange(2)} for _ in range(2))]:
        assert optimize(fun, **options)(1, 4, X).shape == (3, 128)


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnames": "x"}])
def test_donation(options):
    x = jnp.array(X) + 0
    optimize(pick, **options)(True, x)
    assert x.is_deleted()


def test_unused_arguments_are_dropped_unless_kept():
    def arguments(**options):
        return optimize(lambda x, unused: x + 1, **options).lower(X, W).as_text().count("tensor<128x128xf32>")

    assert arguments() == 0 < arguments(keep_unused=True)


def test_shardings_and_compiler_options():
    rows = NamedSharding(mesh(), P("i"))
    fast = optimize(
        pick, in_shardings=(None, rows), out_shardings=rows, compiler_options={"xla_embed_ir_in_executable": True}
    )
    assert fast(True, X).sharding == rows
    assert_close(fast(True, X), jax.jit(pick)(True, X))


def test_methods_partials_and_callable_objects():
    class Model:
        @optimize(static_argnums=0)
        def method(self, flag, x):
            return pick(flag, x)

        def __call__(self, flag, x):
            return pick(flag, x)

    want = jax.jit(pick)(True, X)
    for fast in (
        Model().method,
        optimize(Model()),
        optimize(functools.partial(pick, weight=W)),
        optimize(jax.jit(pick)),
    ):
        assert_close(fast(True, X), want)


def test_lower_trace_and_eval_shape():
    fast, spec = optimize(pick), jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert fast.eval_shape(True, spec).shape == jax.eval_shape(fast, True, spec).shape == X.shape
    assert_close(fast.trace(True, spec).lower().compile()(True, X), jax.jit(pick)(True, X))


def test_export_round_trip_with_symbolic_shapes():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 128"), X.dtype)
    exported = jax.export.export(optimize(pick, verify=True))(True, spec)
    assert "stablehlo.case" in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_close(restored.call(True, X[:5]), jax.jit(pick)(True, X[:5]))
    assert_close(*(jax.grad(lambda x, f=f: f(True, x).sum())(X) for f in (restored.call, pick)))


@pytest.mark.parametrize(("platform", "branches"), [("cpu", True), ("cuda", False), ("tpu", False)])
def test_export_uses_the_costs_of_its_platform(platform, branches):
    exported = jax.export.export(optimize(pick, verify=True), platforms=[platform])(True, X)
    assert ("stablehlo.case" in exported.mlir_module()) == branches


def test_export_for_several_platforms_rewrites_for_each():
    seen = []
    fast = optimize(pick, passes=[*passes.DEFAULT, lambda jaxpr, context: seen.append(context.platform) or jaxpr])
    exported = jax.export.export(fast, platforms=["cpu", "cuda", "tpu"])(True, X)
    assert seen == ["cpu", "gpu", "tpu"]
    assert_close(exported.call(True, X), jax.jit(pick)(True, X))


def test_nothing_to_gain_gives_jits_own_program():
    def fun(x):
        return jnp.where(x > 0, jax.nn.softmax(x), x)

    assert optimize(fun).lower(X).as_text() == jax.jit(fun).lower(X).as_text()


def test_named_scopes_and_source_lines_survive():
    def fun(flag, x):
        with jax.named_scope("my_scope"):
            y = jnp.cos(tower(x))
        return jnp.where(flag, y, x)

    text = optimize(fun).lower(True, X).as_text(debug_info=True)
    assert "stablehlo.case" in text and "my_scope/cos" in text
    assert f'test_optimize.py":{fun.__code__.co_firstlineno + 2}' in text


def test_disabled_by_the_environment(monkeypatch):
    monkeypatch.setenv("JAXPASSES_DISABLE", "1")
    assert optimize(pick, strict=True).lower(True, X).as_text() == jax.jit(pick).lower(True, X).as_text()
    monkeypatch.setenv("JAXPASSES_DISABLE", "0")
    assert has_branch(optimize(pick), True, X)


def test_runs_eagerly_under_disable_jit():
    with jax.disable_jit():
        assert optimize(lambda x: x + 1 if x > 0 else x)(jnp.array(1)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static_argnum": 0}, "no option 'static_argnum'"),
        ({"passes": "PruneSwitches"}, "must be a list of passes"),
        ({"passes": [passes.PruneSwitches]}, r"write PruneSwitches\(\)"),
        ({"passes": [3]}, "must be a callable"),
        ({"passes": [lambda jaxpr: jaxpr]}, r"must take \(jaxpr, context\)"),
        ({"strict": "yes"}, "strict must be True or False"),
        ({"verify": None}, "verify must be True or False"),
    ],
)
def test_wrong_options_fail_at_decoration(options, message):
    with pytest.raises(TypeError, match=message):
        optimize(**options)


def test_wrong_function_or_jit_option_fails_at_decoration():
    with pytest.raises(TypeError, match="needs a function"):
        optimize(3)
    with pytest.raises(ValueError, match="static_argnames"):
        optimize(pick, static_argnames="missing")
    with pytest.raises(ValueError, match="min_gain must be a number"):
        passes.FunctionalizeConds(min_gain=-1)


def doubling(jaxpr, context):
    context.applied(jaxpr.eqns[0], "doubled")
    return jax.make_jaxpr(lambda *args: [2 * y for y in ir.evaluate(jaxpr, args)])(*jaxpr.in_avals)


def test_a_users_pass_runs_once_and_also_under_grad():
    fast = optimize(jnp.sin, passes=[*passes.DEFAULT, doubling, *passes.DEFAULT], verify=True)
    value, slope = jax.value_and_grad(fast)(1.0)
    np.testing.assert_allclose([fast(1.0), value, slope], 2 * np.array([np.sin(1), np.sin(1), np.cos(1)]), rtol=1e-6)


def test_a_users_pass_sees_its_target():
    seen = []
    fast = optimize(jnp.sin, strict=True, passes=[lambda jaxpr, context: seen.append(context) or jaxpr])
    fast(jax.device_put(X, NamedSharding(mesh(), P("i"))))
    assert [(c.platform, c.device_count, c.strict) for c in seen] == [("cpu", 4, True)]


@pytest.mark.parametrize(
    ("result", "message"), [(lambda: None, "must return a closed jaxpr"), (jax.make_jaxpr(lambda: 1), "keep the")]
)
def test_a_users_pass_that_misbehaves_is_named(result, message):
    def broken(jaxpr, context):
        return result()

    with pytest.raises(TypeError, match=message) as caught:
        optimize(jnp.sin, passes=[broken])(1.0)
    assert "in the pass broken" in caught.value.__notes__[0]


def test_verify_catches_a_malformed_jaxpr():
    def reverse(jaxpr, context):
        return type(jaxpr)(jaxpr.jaxpr.replace(eqns=jaxpr.eqns[::-1]), jaxpr.consts)

    with pytest.raises(jax.extend.core.JaxprTypeError):
        optimize(lambda x: jnp.sin(jnp.cos(x)), passes=[reverse], verify=True)(1.0)


def test_a_failing_built_in_pass_warns_once_and_is_left_out(monkeypatch):
    monkeypatch.setattr(passes.PruneSwitches, "rewrite", lambda *_: 1 / 0)
    fast = optimize(pick)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(fast(True, X), jax.jit(pick)(True, X))
        assert has_branch(fast, True, W)
    (warning,) = caught
    assert "PruneSwitches" in str(warning.message)
    assert f"test_optimize.py:{pick.__code__.co_firstlineno}" in str(warning.message)
    with pytest.raises(ZeroDivisionError):
        optimize(pick, verify=True)(True, X)


def test_assert_equivalent_notices_a_wrong_pass():
    with pytest.raises(AssertionError, match=r"result\['y'\] differs"):
        jaxpasses.testing.assert_equivalent(lambda x: {"y": x + 1}, X, passes=[doubling])
    with pytest.raises(AssertionError, match="differs"):
        jaxpasses.testing.assert_equivalent(lambda n: n + 1, 3, passes=[doubling])
