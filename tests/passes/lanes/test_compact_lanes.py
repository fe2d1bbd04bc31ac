import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    W,
    assert_agree,
    assert_close,
    count,
    find,
    line_of,
    mesh,
    names,
    normal,
    refusal,
    rewritten,
    run_pass,
    tower,
)
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, ir, optimize, passes
from jaxpasses.passes import CompactLanes

COMPACT = CompactLanes(chunk=4, max_share=0.5)
PIPELINE = [COMPACT if isinstance(one, CompactLanes) else one for one in passes.DEFAULT]
LANES = 32
BATCH = normal(0, LANES, 128)
# None, one, either side of a chunk's edge, either side of the limit, and all.
FLAGS = [np.random.default_rng(n).permutation(LANES) < n for n in (0, 1, 4, 5, 16, 17, LANES)]


def chunk_loops(jaxpr):
    return [eqn for eqn in find(jaxpr, "while") if "flagged_lanes" in ir.named_scopes(eqn)]


def check(fun, *, loops=1):
    """`fun(flags, x)` is compacted, and right for any share of flags."""
    fast, plain = optimize(fun, passes=PIPELINE, verify=True), jax.jit(fun)
    after = explain(fast)(FLAGS[0], BATCH).after
    assert len(chunk_loops(after)) == loops
    assert_close([fast(flags, BATCH) for flags in FLAGS], [plain(flags, BATCH) for flags in FLAGS])
    return after


def by_lane(flag, x):
    return jnp.where(flag, tower(x), x * 0.5)


def tall(x):
    """Work that repays moving more values around it."""
    return tower(tower(tower(x)))


def by_tall_lane(flag, x):
    return jnp.where(flag, tall(x), x * 0.5)


SPELLINGS = {
    "vmapped_where": jax.vmap(by_lane),
    "vmapped_cond": jax.vmap(lambda flag, x: lax.cond(flag, tower, jnp.negative, x)),
    "false_arm": jax.vmap(lambda flag, x: lax.cond(~flag, jnp.negative, tower, x)),
    "by_hand": lambda flags, x: jnp.where(flags[:, None], tower(x), 0.0),
    "negated_by_hand": lambda flags, x: jnp.where(~flags.reshape(-1, 1), x, tower(x)),
    "lanes_last": lambda flags, x: jnp.where(flags, tower(x).T, x.T),
    "lanes_in_the_middle": lambda flags, x: jax.vmap(by_tall_lane, (0, 1), 1)(flags, jnp.stack([x, -x])),
    "lanes_merged_with_rows": lambda flags, x: jnp.where(
        flags[:, None], tower(jnp.tile(x, 2).reshape(-1, 128)).reshape(LANES, -1), 1.0
    ),
    "solve": jax.vmap(
        lambda flag, x: jnp.where(flag, jnp.linalg.solve(x[:, None] * x / 999 + jnp.eye(128), tower(x)), x)
    ),
    "scalars": lambda flags, x: jnp.where(flags, tower(x).sum(1), 0),
    "gate": lambda flags, x: x + flags[:, None] * tall(x),
    "vmapped_gate": jax.vmap(lambda flag, x: (1 - flag) * x + flag * tall(x)),
    "several_results": jax.vmap(lambda flag, x: (y := by_lane(flag, x), jnp.where(~flag, 0, tower(x).argmax()), y)),
    "loops": jax.vmap(
        lambda flag, x: jnp.where(flag, lax.while_loop(lambda y: y @ y > 0.1, lambda y: tower(y) / 2, x), x)
    ),
    "outer_flags_only": jax.vmap(lambda flag, x: jax.vmap(by_lane, (None, 0))(flag, jnp.stack([x, x + 1]))),
    "nested_vmaps": lambda flags, x: jax.vmap(jax.vmap(by_lane))(flags.reshape(4, 8), x.reshape(4, 8, -1)),
    "crossed_vmaps": lambda flags, x: jax.vmap(
        jax.vmap(lambda flag, a, b: by_tall_lane(flag, a + b), (0, None, 0)), (1, 0, None), 1
    )(flags.reshape(8, 4), x[:4], x[:8]),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPELLINGS)
def test_runs_the_arm_on_chunks(name):
    after = check(SPELLINGS[name])
    assert "dot_general" not in names(after)
    (loop,) = chunk_loops(after)
    assert max(ir.size(dot.outvars[0]) for dot in find(loop.params["body_jaxpr"], "dot_general")) <= 4 * 256


def test_vmap_outside_with_the_default_costs():
    fast = jax.jit(jax.vmap(optimize(by_lane, verify=True)))
    x = np.tile(BATCH, (8, 1))
    assert "flagged_lanes" in fast.lower(x[:, 0] > 0, x).as_text(debug_info=True)
    for limit in (-9, -2, -1, -0.3, 0.5, 9):
        assert_close(fast(x[:, 0] < limit, x), jax.vmap(by_lane)(x[:, 0] < limit, x))


def test_each_dear_arm_of_a_switch():
    def fun(flags, x):
        arms = [tower, jnp.negative, lambda x: tower(-x), jnp.abs]
        return jax.vmap(lambda index, x: lax.switch(index, arms, x))(flags * (np.arange(LANES) % 6 - 1), x)

    check(fun, loops=2)
    check(jax.vmap(lambda flag, x: jnp.where(flag, tower(x), tower(x + 1))), loops=2)


def test_selects_that_depend_on_each_other():
    check(jax.vmap(lambda flag, x: by_lane(flag, by_lane(flag, x)[::-1])), loops=2)
    check(lambda flags, x: jax.vmap(by_lane)(flags, jax.vmap(by_lane)(flags, x)[::-1]), loops=2)


def test_random_streams_are_bit_identical():
    def step(done, key, world):
        key, fresh = jax.random.split(key)
        new = jax.random.bits(fresh, (2000,)).at[jax.random.randint(fresh, (), 0, 2000)].set(0)
        return jnp.where(done, jnp.sort(new)[:128], world), jnp.where(done, fresh, key)

    with jax.debug_key_reuse(True):
        fresh = jax.vmap(lambda done, key: jnp.where(done, jnp.sort(jax.random.normal(key, (999,))), 0))
        optimize(fresh, passes=PIPELINE, verify=True)(FLAGS[1], jax.random.split(jax.random.key(0), LANES))
    check(lambda flags, x: jax.vmap(step)(flags, jax.random.split(jax.random.key(0), LANES), x.astype(jnp.uint32)))


def test_where_lanes_mix_the_arm_is_skipped_only_when_none_is_flagged():
    def fun(flags, x):
        y = jnp.cumsum(tower(x), 0)
        return jnp.where(flags[:, None], y, x)

    assert "dot_general" not in names(check(fun, loops=0))
    (missed,) = [remark for remark in explain(fun)(FLAGS[0], BATCH).remarks if not remark.applied]
    assert "cumsum mixes lanes" in missed.message and missed.source == line_of(fun, "cumsum")


def test_the_work_after_a_mix_is_still_compacted():
    check(lambda flags, x: jnp.where(flags[:, None], tower(x - tower(x).mean(0) + jnp.arange(LANES)[:, None]), x))


def test_a_second_run_changes_nothing():
    after = rewritten(COMPACT, SPELLINGS["by_hand"], FLAGS[0], BATCH, differentiable=False)
    refusal(COMPACT, lambda *args: ir.evaluate(after, args), FLAGS[0], BATCH, differentiable=False)


def test_leaves_cheap_shared_and_per_element_selects():
    default = CompactLanes()
    refusal(default, lambda flags, x: jnp.where(flags[:, None], x * 2 + 1, x), FLAGS[0], BATCH)
    refusal(default, lambda flags, x: (jnp.where(flags[:, None], y := tower(x), x), y), FLAGS[0], BATCH)
    refusal(default, lambda x: jnp.where(x > 0, tower(x), x), BATCH)
    refusal(default, SPELLINGS["by_hand"], FLAGS[0], BATCH, platform="gpu")
    refusal(default, SPELLINGS["gate"], FLAGS[0], BATCH, strict=True)


def test_leaves_an_arm_whose_inputs_would_cost_too_much_to_unfuse():
    def fun(flags, masks):
        x = sum(mask.astype(np.float32) for mask in masks)
        return jnp.where(flags[:, None], tower(x), 0), [mask.any() for mask in masks]

    def fused(flags, x):
        return fun(flags, [x > level for level in range(12)])

    rewritten(CompactLanes(), fun, FLAGS[0], [level < BATCH for level in range(12)])
    refusal(CompactLanes(), fused, FLAGS[0], BATCH)


def test_selects_on_random_keys():
    def fun(flags, x):
        keys = jax.vmap(jax.random.key)(jnp.arange(LANES))
        arms = [jax.vmap(jax.random.fold_in)(keys, tower(x * sign).argmax(1)) for sign in (1, -1)]
        return jnp.where(flags, *arms)

    check(fun, loops=2)


def test_a_callback_in_the_arm_still_sees_every_lane():
    def fun(flags, x):
        return jnp.where(flags[:, None], tower(jax.pure_callback(lambda x: np.roll(x, 1, 0), x, x)), x)

    assert "pure_callback" in names(check(fun))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["vmapped_where", "vmapped_cond", "nested_vmaps"])
def test_derivatives(name):
    fun = SPELLINGS[name]

    def gradient(f):
        return jax.jit(jax.grad(lambda flags, x: jnp.sin(f(flags, x)).sum(), 1))

    alone = rewritten(COMPACT, fun, FLAGS[0], BATCH)
    variants = gradient(optimize(fun)), optimize(gradient(fun), passes=PIPELINE, verify=True)
    for variant in (*variants, gradient(lambda *args: ir.evaluate(alone, args)[0])):
        assert_close([variant(flags, BATCH) for flags in FLAGS], [gradient(fun)(flags, BATCH) for flags in FLAGS])
    assert_agree(COMPACT, fun, *((flags, BATCH) for flags in FLAGS))


def collectives(compiled, *args):
    return re.findall(
        r" (all-reduce|all-gather|all-to-all|collective-permute)\(", compiled.lower(*args).compile().as_text()
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_refuses_on_several_devices(kind):
    fun = SPELLINGS["by_hand"]
    with jax.set_mesh(mesh(kind)):
        args = jax.device_put((FLAGS[2], BATCH), NamedSharding(mesh(kind), P("i")))
        fast = optimize(fun, passes=PIPELINE, verify=True)
        assert "could add communication" in str(explain(fast)(*args))
        assert not collectives(fast, *args)
        assert_close(fast(*args), jax.jit(fun)(*args))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["vmapped_where", "by_hand", "loops"])
def test_compacts_each_shard(name, check_vma):
    two = mesh(shape=(2,))
    fun = jax.shard_map(SPELLINGS[name], mesh=two, in_specs=P("i"), out_specs=P("i"), check_vma=check_vma)
    assert count(check(fun), "shard_map") == 1
    assert not collectives(optimize(fun, passes=PIPELINE), FLAGS[2], BATCH)


def test_rejects_wrong_options():
    with pytest.raises(ValueError, match="chunk must be a whole number"):
        CompactLanes(chunk=0)
    with pytest.raises(ValueError, match="max_share must be a number"):
        CompactLanes(max_share="half")


def test_a_fixed_pattern_is_left_alone():
    x = normal(0, 512, 128)
    assert not refusal(CompactLanes(), lambda x: jnp.where(jnp.arange(512)[:, None] < 500, tower(x), x), x)


@pytest.mark.parametrize("fill", [0.0, -1e4, -jnp.inf])
def test_the_fill_says_nothing_of_how_many_lanes_are_flagged(fill):
    rows, x = np.arange(512)[:, None] < 3, normal(0, 512, 128)
    rewritten(CompactLanes(), lambda p, x: jnp.where(p, tower(x), fill), rows, x)


def test_of_two_long_arms_only_the_slower_is_compiled_again():
    def long(x, weight, layers):
        return functools.reduce(lambda x, _: jnp.tanh(x @ weight), range(layers), x)

    def fun(p, x, w):
        return jnp.where(p, long(x, w, 900), long(-x, w, 300))

    _, after, remarks = run_pass(
        CompactLanes(), fun, np.arange(512)[:, None] < 3, normal(0, 512, 128), W, differentiable=False
    )
    assert count(after, "dot_general") == 2 * 900 + 300 and len(remarks) == 1


def test_the_remark_gives_the_extra_memory():
    flags, x = np.arange(2048)[:, None] < 3, normal(0, 2048, 128)
    (remark,) = explain(lambda p, x: jnp.where(p, tower(x), x))(flags, x).remarks
    assert "needs about 1.0 MB more memory" in remark.message
