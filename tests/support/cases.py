"""A random program with the way it is called, and the check that `optimize`, jit and eager execution agree on it."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import programs
from helpers import assert_close
from hypothesis import strategies as st

from jaxpasses import explain, optimize, passes, targets
from jaxpasses.pipeline import Pipeline, name_of
from jaxpasses.shapes.dynamic import ERASE_SHAPES
from jaxpasses.shapes.programs import CallPlan

REFUSABLE = ["get", "swap", "addupdate", "io_callback", "cond", "cos", "tanh", "scan"]


def _gradient(fun):
    def loss(*args):
        floats, payload = fun(*args)
        return jnp.sin(floats).sum(), payload

    return jax.grad(loss, 3, has_aux=True)


TRANSFORMS = {"jit": jax.jit, "vmap": jax.vmap, "grad": _gradient, "checkpoint": jax.checkpoint}
ENTRY_POINTS = {
    "call": lambda fun, args: fun,
    "lower": lambda fun, args: fun.lower(*args).compile(),
    "trace": lambda fun, args: fun.trace(*args).lower().compile(),
    "export": lambda fun, args: jax.jit(jax.export.export(fun)(*args).call),
    "wraps": lambda fun, args: functools.wraps(lambda *args: None)(fun),
}
SETTINGS = {
    "default": contextlib.nullcontext,
    "enable_checks": lambda: jax.enable_checks(True),
    "check_tracer_leaks": lambda: jax.check_tracer_leaks(True),
    "debug_key_reuse": lambda: jax.debug_key_reuse(True),
    "debug_nans": lambda: jax.debug_nans(True),
    "strict_promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "no_rank_promotion": lambda: jax.numpy_rank_promotion("raise"),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "x64": lambda: jax.enable_x64(True),
}


@dataclasses.dataclass(frozen=True)
class Case:
    program: list
    # Transformations of the function before and after it is optimized, innermost first.
    inside: tuple = ()
    outside: tuple = ()
    entry: str = "call"
    setting: str = "default"
    is_dynamic: bool = False
    has_effects: bool = False
    # With effects, whether the function closes over its refs, which then last from call to call.
    has_state: bool = False
    payload: str = "int32"
    strict: bool = False
    # Whether the cost model is told to take every chance, without which few tiny programs would change.
    is_forced: bool = True
    # Whether that includes rolling and tiling. Their loops take long to compile, and hide work from other passes.
    makes_loops: bool = False
    cache_order: str | None = None
    # The platform whose costs decide, and whose forms of code are made. The program runs on a CPU in any case.
    platform: str = "cpu"
    # The trips between two tests of `ExitEarly`. Other passes' chunks, blocks and lengths grow with it.
    every: int = 1
    # The primitives that `OutlineSubgraphs` leaves out, or None to leave out that pass.
    refused: frozenset | None = None

    @property
    def passes(self):
        eager = [
            passes.DeriveKVCache(min_gain=0),
            passes.TrimPadding(lengths=[4 + self.every]),
            passes.BlockAttention(block=self.every + 2),
            passes.SkipZeros(chunk=self.every + 1, min_gain=0),
            passes.IndexOneHots(min_gain=0),
            passes.ComputeParts(min_gain=0),
            passes.FunctionalizeConds(min_gain=0),
            passes.SplitStackedCarries(min_gain=0),
            passes.FoldTransposes(max_rows=4),
            passes.WindowAttention(windows=[4]),
            passes.CompactLanes(chunk=2, max_share=0.6, min_gain=0),
            passes.NarrowSelects(min_gain=0),
            passes.HoistInvariants(min_gain=0),
            passes.DropFinishedLanes(chunk=2),
            passes.WriteInPlace(min_gain=0),
            passes.ExitEarly(every=self.every),
            passes.Respell(min_gain=0),
            passes.SplitShortAxes(min_gain=0),
            passes.StoreStencils(min_gain=0),
            passes.FuseSmallLoops(min_gain=0),
            passes.TransposeKVCache(order=self.cache_order),
        ]
        if self.makes_loops:
            eager += [passes.RollLoops(min_seconds=0), passes.TileLargeValues(min_gain=0)]
        replacements = {type(one): one for one in eager} if self.is_forced else {}
        chosen = [replacements.get(type(one), one) for one in passes.DEFAULT]
        if self.refused is not None:
            chosen.append(passes.OutlineSubgraphs(lambda eqn: eqn.primitive.name not in self.refused))
        return chosen


def _cases(program, **fixed):
    refusals = st.frozensets(st.sampled_from(REFUSABLE), max_size=3)
    choices = {
        "payload": st.sampled_from(programs.PAYLOAD_DTYPES + programs.WIDE_DTYPES),
        "strict": st.sampled_from([False] * 5 + [True]),
        "refused": refusals if "has_effects" in fixed else st.one_of(*[st.none()] * 5, refusals),
        "platform": st.sampled_from(["cpu"] * 3 + ["gpu"]),
        "setting": st.just("default") | st.sampled_from(list(SETTINGS)),
        "entry": st.just("call") | st.sampled_from(list(ENTRY_POINTS)),
    }
    return st.builds(Case, program, **(choices | fixed))


def pure(program=programs.pure_programs, around=((),), **fixed):
    """`around` lists the choices of transformations. Others join them, and `optimize` stands anywhere among them."""

    @st.composite
    def cases(draw):
        chain = [*draw(st.sampled_from(around))]
        for extra in draw(st.lists(st.sampled_from(["jit", "checkpoint"]), max_size=2)):
            chain.insert(draw(st.integers(0, len(chain))), extra)
        place = draw(st.just(len(chain)) | st.integers(0, len(chain)))
        case = draw(_cases(program, **{name: st.just(value) for name, value in fixed.items()}))
        if case.is_dynamic:
            return dataclasses.replace(case, inside=tuple(chain), entry="call")
        return dataclasses.replace(case, inside=tuple(chain[:place]), outside=tuple(chain[place:]))

    return cases()


def _with_every_up_to(most, cases):
    return st.builds(dataclasses.replace, cases, every=st.integers(1, most))


def looping(*kinds):
    around = [(), (), ("vmap",), ("vmap",), ("grad",)]
    return _with_every_up_to(3, pure(programs.looping_programs(kinds), around))


BATCHED = [("vmap",), ("vmap",), ("grad", "vmap")]
TRANSFORMED = [("vmap",), ("grad",), ("grad", "vmap")]
partial = pure(programs.partial_programs, [(), (), ("grad",), ("vmap",)], payload="int32")
masked = _with_every_up_to(4, pure(programs.masked_programs, [(), (), ("grad",)], payload="int32"))
repeating = pure(
    st.builds(lambda program, trips: program[:2] * trips, programs.pure_programs, st.integers(3, 6)),
    [(), (), ("grad",), ("vmap",)],
    makes_loops=True,
)
tiled = pure(programs.partial_programs | programs.masked_programs, [(), ("grad",)], payload="int32", makes_loops=True)
attending = _with_every_up_to(4, pure(programs.attending_programs, payload="int32"))
effectful = _cases(
    programs.effectful_programs, has_effects=st.just(True), has_state=st.booleans(), entry=st.just("call")
)
decoding = _cases(
    programs.decoding_programs,
    inside=st.sampled_from([()] * 6 + [("vmap",), ("grad",)]),
    payload=st.just("int32"),
    cache_order=st.sampled_from([None, "bhds", "sbhd", "dhsb"]),
)


@contextlib.contextmanager
def changes():
    """A set that gets the name of each pass that changes a program, and of shape erasure if a padded one runs."""
    names, apply, run = set(), Pipeline._apply, CallPlan.run

    def watched_apply(self, one, jaxpr, context):
        result = apply(self, one, jaxpr, context)
        if result is not jaxpr:
            names.add(name_of(one))
        return result

    def watched_run(self, *args):
        names.add(ERASE_SHAPES)
        return run(self, *args)

    with mock.patch.object(Pipeline, "_apply", watched_apply), mock.patch.object(CallPlan, "run", watched_run):
        yield names


@contextlib.contextmanager
def _x64_in_all_threads(enabled):
    """`jax.enable_x64` holds in one thread, and XLA may run a callback in another."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def check(case):
    """Returns the names of the passes that changed the program."""
    is_wide = case.payload in programs.WIDE_DTYPES or case.setting == "x64"
    if case.payload == "key" and case.setting == "debug_key_reuse":  # The programs do reuse keys.
        case = dataclasses.replace(case, setting="default")
    target = targets.for_platform(case.platform if case.is_forced else "cpu")
    costs = mock.patch.dict(targets.model.platforms._TARGETS, cpu=target)
    with _x64_in_all_threads(is_wide), costs, changes() as changed:
        calls = programs.inputs(case.payload, "float64" if case.payload in programs.WIDE_DTYPES else "float32")
        decorate = functools.partial(optimize, passes=case.passes, strict=case.strict, verify=True)
        (_check_effects if case.has_effects else _check_values)(case, decorate, calls)
    return changed


def _leniently(fun):
    """The programs promote freely. Strict settings stay in force for whatever else is traced."""

    @functools.wraps(fun)
    def lenient(*args):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"), jax.transfer_guard("allow"):
            return fun(*args)

    return lenient


def _check_effects(case, decorate, calls):
    def observe(decorate, calls, setting="default"):
        log = programs.Log()
        refs = programs.new_refs(calls[0][3]) if case.has_state else None
        compiled = decorate(_leniently(programs.as_function(case.program, log=log, refs=refs)))
        with SETTINGS[setting]():
            results = jax.block_until_ready([compiled(*args) for args in calls])
            jax.effects_barrier()
        return results, [tag for tag, _ in log], [value for _, value in log], log.pure_calls

    setting = "default" if case.setting == "transfer_guard" else case.setting  # Callbacks transfer.
    got, want = observe(decorate, calls, setting), observe(jax.jit, calls)
    with jax.disable_jit():
        results, order, logged, _ = observe(lambda fun: fun, calls[:2])
    assert got[1] == want[1] and got[1][: len(order)] == order
    assert got[3] >= want[3], "a pure callback was dropped"
    assert_close((got[0], got[2]), (want[0], want[2]))
    assert_close((got[0][:2], got[2][: len(order)]), (results, logged))


def _transformed(fun, names):
    return functools.reduce(lambda fun, name: TRANSFORMS[name](fun), names, fun)


def as_written(case):
    """The function that is optimized, with all transformations inside, and some arguments."""
    chain, calls = case.inside + case.outside, programs.inputs()
    fun = _transformed(programs.as_function(case.program, differentiable="grad" in chain), chain)
    return fun, jax.tree.map(lambda *x: jnp.stack(x), *calls) if "vmap" in chain else calls[0]


def _check_values(case, decorate, calls):
    chain = case.inside + case.outside
    plain = _leniently(programs.as_function(case.program, differentiable="grad" in chain))
    is_batched = "vmap" in chain
    # Batches in which the lanes differ, and in which all take one arm or the other.
    batches = [calls, calls[:1] * 7, calls[4:5] * 7]
    inputs = [jax.tree.map(lambda *x: jnp.stack(x), *batch) for batch in batches] if is_batched else calls

    shapes = {"dynamic": "lanes, ...", "buckets": [9]} if case.is_dynamic else {}
    fast = decorate(_leniently(_transformed(plain, case.inside)), **shapes)
    if case.outside:
        fast = jax.jit(_leniently(_transformed(fast, case.outside)))
    with SETTINGS[case.setting]():
        if case.entry != "call":
            promised, described = fast.eval_shape(*inputs[0]), explain(fast)(*inputs[0]).after.out_avals
        run = ENTRY_POINTS[case.entry](fast, inputs[0])
        got = [run(*args) for args in inputs]
    if case.entry != "call":
        for result, *types in zip(jax.tree.leaves(got[0]), jax.tree.leaves(promised), described, strict=True):
            assert all((one.shape, one.dtype) == (result.shape, result.dtype) for one in types)

    jitted = jax.jit(_transformed(plain, chain))
    assert_close(got, [jitted(*args) for args in inputs])
    one_lane = _gradient(plain) if "grad" in chain else plain
    with jax.disable_jit():
        for i in (1, 3):
            assert_close(jax.tree.map(lambda x, i=i: x[i], got[0]) if is_batched else got[i], one_lane(*calls[i]))
