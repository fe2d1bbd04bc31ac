"""Random programs give the same values and the same effects before and after the passes.

`scripts/fuzz.py` runs the same check on many more.
"""

import collections

import cases
import jax
import programs
import pytest
import surroundings
from helpers import assert_close
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from jaxpasses import Context, ir
from jaxpasses.analysis import dependence

BRANCHING = ["Simplify", "PruneSwitches", "FunctionalizeConds", "MergeConds"]
MOST_BATCHES = 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy, examples, expected, least",
    [
        pytest.param(cases.pure(), 40, [*BRANCHING, "FoldTransposes"], 3, id="plain"),
        pytest.param(cases.pure(around=[("grad",)]), 10, ["FunctionalizeConds"], 1, id="grad"),
        pytest.param(
            cases.pure(around=[("vmap",)]), 24, ["ShareOperands", "CompactLanes", "NarrowSelects"], 3, id="vmap"
        ),
        pytest.param(cases.pure(around=cases.BATCHED, is_dynamic=True), 12, ["EraseShapes"], 3, id="dynamic"),
        pytest.param(
            cases.pure(programs.dear_programs, [(), ("vmap",)], is_forced=False),
            30,
            ["FunctionalizeConds", "CompactLanes"],
            3,
            id="default_costs",
        ),
        pytest.param(cases.partial, 20, ["ComputeParts"], 12, id="parts"),
        pytest.param(cases.looping(*programs.ENDINGS), 16, ["ExitEarly"], 8, id="endings"),
        pytest.param(cases.looping("uneven"), 4, ["DropFinishedLanes"], 1, id="uneven_loops"),
        pytest.param(cases.looping("layers"), 4, ["HoistInvariants"], 1, id="layers"),
        pytest.param(cases.looping("ring"), 6, ["WriteInPlace"], 1, id="rings"),
        pytest.param(cases.masked, 8, ["SkipZeros", "IndexOneHots"], 1, id="zeros"),
        pytest.param(cases.repeating, 6, ["RollLoops"], 2, id="repeats"),
        pytest.param(cases.tiled, 6, ["TileLargeValues"], 2, id="tiles"),
        pytest.param(cases.attending, 4, ["BlockAttention"], 1, id="attention"),
        pytest.param(cases.effectful, 50, ["OutlineSubgraphs", "MergeConds"], 3, id="effects"),
        pytest.param(cases.decoding, 6, ["SplitStackedCarries", "WindowAttention", "TransposeKVCache"], 3, id="caches"),
    ],
)
def test_random_programs(strategy, examples, expected, least):
    fired = collections.Counter()

    # Shrinking takes many minutes, and is left to the long mode.
    @settings(max_examples=examples, phases=[Phase.generate], report_multiple_bugs=False)
    @given(strategy)
    def check(case):
        fired.update(cases.check(case))

    # A seed's draws change with Hypothesis' release, so a batch that misses a pass is followed by another.
    for number in range(MOST_BATCHES):
        seed(number)(check)()
        if not (seldom_fired := [name for name in expected if fired[name] < least]):
            break
    assert not seldom_fired, fired


@pytest.mark.slow
def test_functions_from_the_census_in_random_surroundings():
    fired = collections.Counter()

    @settings(max_examples=40, phases=[Phase.generate], report_multiple_bugs=False)
    @given(surroundings.drawn())
    def check(case):
        fired.update(surroundings.check(case))

    check()
    assert fired["ComputeParts"] and fired["CompactLanes"], fired


@pytest.mark.slow
def test_examples_of_spellings_in_random_surroundings():
    fired = collections.Counter()

    @settings(max_examples=6, phases=[Phase.generate], report_multiple_bugs=False)
    @given(surroundings.spelling_examples())
    def check(case):
        fired.update(surroundings.check(case))

    check()
    assert fired["Respell"] >= 3, fired


def test_a_part_stops_where_the_mesh_changes_its_kind():
    surroundings.check(surroundings.Case("jax.random.bits", "some_lanes", "unsafe_rbg", has_mesh=True))


def test_new_code_in_a_loop_holds_no_high_level_primitive():
    assert "Respell" in surroundings.check(surroundings.Case("sorted_members_1", "uneven_loop"))


SOLVE = [("solve", 1, 1, 1)]


@pytest.mark.parametrize(
    "program",
    [
        # One arm needs a broadcast both whole and cut to its lanes.
        [
            ("select", "m", [("add", 1, 1, 1)], [("zeros", 2, 0, 2), ("sin", 2, 2, 2)]),
            ("cond", ("ne", "n", 1), [("put", 1, 2, 2)], [("zeros", 0, 2, 0), ("add", 1, 2, 1), ("centre", 1, 1, 0)]),
        ],
        # One group of selects reads a value from inside another's arm.
        [
            ("where", ("le", "n", 1), SOLVE, []),
            ("cond", ("xor", ("le", "f", 1), ("and_", ("gt", "m", 1), ("eq", "n", 1))), SOLVE, [("dot", 2, 1, 2)]),
        ],
    ],
)
def test_rare_programs(program):
    assert "CompactLanes" in cases.check(cases.Case(program, inside=("vmap",)))


@pytest.mark.slow
@settings(max_examples=25, phases=[Phase.generate])
@given(programs.pure_programs, st.sampled_from([p for p in cases.Case([]).passes if type(p).__name__ in BRANCHING]))
def test_a_pass_run_alone_keeps_gradients(program, one):
    calls = programs.inputs()
    jaxpr = jax.make_jaxpr(programs.as_function(program, differentiable=True))(*calls[0])

    def gradients(jaxpr):
        gradient = jax.jit(jax.grad(lambda *args: (ir.evaluate(jaxpr, args)[0] ** 2).sum(), 3))
        return [gradient(*args) for args in calls]

    assert_close(gradients(one(jaxpr, Context("cpu"))), gradients(jaxpr))


def test_a_dropped_write_after_read_edge_is_caught(monkeypatch):
    access = dependence._RefOrder.access

    def forgetful(self, node, eqn):
        for memories in self._memories.values():
            for memory in memories:
                memory.reads_since.clear()
        return access(self, node, eqn)

    monkeypatch.setattr(dependence._RefOrder, "access", forgetful)

    @settings(max_examples=50, phases=[Phase.generate], report_multiple_bugs=False)
    @given(cases.effectful)
    def check(case):
        cases.check(case)

    with pytest.raises(AssertionError, match="Not equal"):
        check()
