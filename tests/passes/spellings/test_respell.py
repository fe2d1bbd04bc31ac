"""Every spelling on its own examples, and what the pass decides."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count, find, has_branch, mesh, normal, per_branch, refusal, rewritten, run_pass
from jax import lax
from spelled import EXAMPLES, ODD_NUMBERS, arguments, assert_alike, forced

from jaxpasses import explain, ir, optimize, passes, tune
from jaxpasses.passes.spellings.convolutions.layers import gradient, layer
from jaxpasses.passes.spellings.registry import SPELLINGS
from jaxpasses.targets.model import releases

each_example = pytest.mark.parametrize("name", EXAMPLES)
DEPTHWISE = layer((2, 32, 32, 64), (3, 3, 1, 64))
CONV = "conv_general_dilated"


def applied(fun, *args, **options):
    return " ".join(remark.message for remark in explain(fun, **options)(*args).remarks if remark.applied)


def spreads_nans_across_groups(example):
    """XLA's gradient of a grouped kernel does, and nothing else can do so in the same way."""
    jaxpr = jax.make_jaxpr(example.fun)(*arguments(example))
    return any(conv.groups_its_batch and conv.outputs > 1 for conv in map(ir.Convolution.of, find(jaxpr, CONV)))


def one_group_at_a_time(kernel_gradient):
    def by_group(image, kernel):
        groups = image.shape[-1] // kernel.shape[-2]
        parts = zip(jnp.split(image, groups, -1), jnp.split(kernel, groups, -1))
        return jnp.concatenate([kernel_gradient(*part) for part in parts], -1)

    return jax.jit(by_group)


def test_every_spelling_has_an_example():
    assert all(one.examples for one in SPELLINGS)


@each_example
def test_results_agree_also_on_ties_and_odd_numbers(name, monkeypatch):
    monkeypatch.setattr(releases, "_RELEASE", (0, 10, 2))  # It has every slow kernel.
    spelling, example = EXAMPLES[name]
    fast, plain, args = (
        optimize(example.fun, passes=forced(spelling), verify=True),
        jax.jit(example.fun),
        arguments(example),
    )
    assert f"({spelling.name})" in applied(fast, *args)
    reference = one_group_at_a_time(example.fun) if spreads_nans_across_groups(example) else plain
    for data in (args, [np.round(x) for x in args]):
        assert_alike(fast(*data), plain(*data))
    for data in (arguments(example, odd) for odd in ODD_NUMBERS):
        assert_alike(fast(*data), reference(*data))


@pytest.mark.sweep
@each_example
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_dtypes(name, dtype):
    spelling, example = EXAMPLES[name]
    with jax.enable_x64(dtype == "float64"):
        args = [jnp.asarray(x, dtype) for x in arguments(example)]
        assert_alike(optimize(example.fun, passes=forced(spelling), verify=True)(*args), jax.jit(example.fun)(*args))


@pytest.mark.sweep
@each_example
def test_derivatives_and_batches(name):
    spelling, example = EXAMPLES[name]
    args = arguments(example)

    def derivative(fun):
        def loss(*args):
            return sum((x * x).sum() for x in jax.tree.leaves(fun(*args)) if jnp.issubdtype(x.dtype, jnp.floating))

        return jax.grad(lambda args: 0.0 + loss(*args))

    want = jax.jit(derivative(example.fun))(args)
    assert_alike(optimize(derivative(example.fun), passes=forced(spelling), verify=True)(args), want)
    _, alone, _ = run_pass(forced(spelling)[0], example.fun, *args)
    assert_alike(jax.jit(derivative(lambda *args: ir.evaluate(alone, args)))(args), want)

    batch, lanes = jax.vmap(example.fun), [np.stack([x, -x]) for x in args]
    assert_alike(optimize(batch, passes=forced(spelling), verify=True)(*lanes), jax.jit(batch)(*lanes))


@pytest.mark.parametrize("example", [DEPTHWISE, gradient(DEPTHWISE, 0), gradient(DEPTHWISE, 1)])
def test_a_depthwise_convolution_and_its_gradients_are_respelled_by_default(example):
    convolutions = find(explain(example.fun)(*arguments(example)).after, CONV)
    assert all(ir.Convolution.of(conv).groups == 1 for conv in convolutions)


def test_a_plain_layer_is_left_alone():
    example = layer((8, 32, 32, 64), (3, 3, 64, 64))
    report = explain(example.fun)(*arguments(example))
    assert report.after is report.before


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_keeps_its_own_convolutions(platform):
    refusal(passes.Respell(), DEPTHWISE.fun, *arguments(DEPTHWISE), platform=platform)


def test_a_slow_convolution_is_worth_a_branch_and_is_respelled_inside_it():
    def fun(flag, x, w):
        return jnp.where(flag, DEPTHWISE.fun(x, w), x)

    args = True, *arguments(DEPTHWISE)
    (cond,) = find(explain(fun)(*args).after, "cond")
    assert has_branch(optimize(fun), *args) and per_branch(cond, CONV) == [0, 0] and max(per_branch(cond, "mul")) == 9


def test_a_convolution_in_a_new_branch_gets_its_features_last_without_the_pass():
    def fun(flag, x, w):
        return jnp.where(flag, lax.conv(x, w, (1,), "SAME"), x)

    fast = optimize(fun, passes=[passes.FunctionalizeConds(min_gain=0)])
    (conv,) = find(explain(fast)(True, normal(0, 2, 64, 128), normal(1, 64, 64, 3)).after, CONV)
    assert ir.Convolution.of(conv).has_features_last


def test_a_convolution_in_a_loop_is_mended_though_nothing_else_gains():
    _, example = EXAMPLES["features_last_0"]
    after = explain(example.fun)(*arguments(example)).after
    assert count(after, "scan") and all(ir.Convolution.of(conv).has_features_last for conv in find(after, CONV))


def test_a_wide_kernel_compiles_no_term_for_each_tap():
    example = layer((1, 2000, 4), (301, 1, 4))
    after = rewritten(passes.Respell(prefer="shifted_products"), example.fun, *arguments(example), differentiable=False)
    assert count(after, CONV) == 0 and count(after, "mul") < 60


def test_integers_stay_with_xla():
    refusal(passes.Respell(min_gain=0), DEPTHWISE.fun, *(x.astype(np.int32) for x in arguments(DEPTHWISE)))


def test_a_remark_says_why_sharded_work_stays():
    assert "communication" in refusal(passes.Respell(), DEPTHWISE.fun, *arguments(DEPTHWISE), device_count=4)


@pytest.mark.parametrize("argument", [0, 1])
def test_each_device_respells_its_own_shard(argument):
    example = gradient(layer((2, 32, 32, 256), (3, 3, 1, 256), stride=2), argument)
    fun = jax.shard_map(example.fun, mesh=mesh(), in_specs=jax.P("i"), out_specs=jax.P("i"))
    args = [np.concatenate([x, -x, 2 * x, x]) for x in arguments(example)]
    assert "this convolution" in applied(fun, *args)
    assert_alike(optimize(fun, verify=True)(*args), jax.jit(fun)(*args))


def test_options():
    args = arguments(DEPTHWISE)
    assert "(shifted_products)" not in applied(
        optimize(DEPTHWISE.fun, passes=passes.Respell(avoid=" shifted_products")), *args
    )
    assert "(groups_in_turn)" in applied(
        optimize(DEPTHWISE.fun, passes=passes.Respell(prefer=["groups_in_turn"])), *args
    )
    with pytest.raises(ValueError, match=r"prefer names no spelling in 'fft'.*shifted_products"):
        passes.Respell(prefer=["fft"])


def test_tune_times_the_spellings(capsys):
    example = layer((1, 16, 16, 8), (3, 3, 1, 8))
    tune(example.fun, passes=[passes.Respell()], budget=60)(*arguments(example))
    said = capsys.readouterr().err
    assert re.search(r"Respell\((prefer|avoid)=.*its speed", said)
    assert "pool_of_slices" not in said
