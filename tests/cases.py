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

from jaxpasses import optimize, passes
from jaxpasses.pipeline import Pipeline, name_of

TRANSFORMS = ["none", "vmap", "vmap_outside", "grad", "grad_outside", "vmap_of_grad", "dynamic"]
REFUSABLE = ["get", "swap", "addupdate", "io_callback", "cond", "cos", "tanh", "scan"]


@dataclasses.dataclass(frozen=True)
class Case:
    program: list
    transform: str = "none"
    has_effects: bool = False
    payload: str = "int32"
    strict: bool = False
    cache_order: str | None = None
    # The primitives that `OutlineSubgraphs` leaves out, or None to leave out that pass.
    refused: frozenset | None = None

    @property
    def passes(self):
        """The programs are tiny, so the cost model is told to take every chance."""
        eager = [
            passes.FunctionalizeConds(min_gain=0),
            passes.SplitStackedCarries(min_gain=0),
            passes.FoldTransposes(max_rows=4),
            passes.WindowAttention(windows=[4]),
            passes.CompactLanes(chunk=2, max_share=0.6, min_gain=0),
            passes.NarrowSelects(min_gain=0),
            passes.TransposeKVCache(order=self.cache_order),
        ]
        chosen = [next((new for new in eager if type(new) is type(one)), one) for one in passes.DEFAULT]
        if self.refused is not None:
            chosen.append(passes.OutlineSubgraphs(lambda eqn: eqn.primitive.name not in self.refused))
        return chosen


def _cases(program, **fixed):
    refusals = st.frozensets(st.sampled_from(REFUSABLE), max_size=3)
    choices = {
        "payload": st.sampled_from(programs.PAYLOAD_DTYPES + programs.WIDE_DTYPES),
        "strict": st.sampled_from([False] * 5 + [True]),
        "refused": refusals if "has_effects" in fixed else st.one_of(*[st.none()] * 5, refusals),
    }
    return st.builds(Case, program, **(choices | fixed))


def pure(transforms, program=programs.pure_programs):
    return _cases(program, transform=st.sampled_from(transforms))


effectful = _cases(programs.effectful_programs, has_effects=st.just(True))
decoding = _cases(
    programs.decoding_programs,
    transform=st.sampled_from(["none"] * 6 + ["vmap", "grad"]),
    payload=st.just("int32"),
    cache_order=st.sampled_from([None, "bhds", "sbhd", "dhsb"]),
)


@contextlib.contextmanager
def changes():
    """A set that gets the name of each pass that changes a program."""
    names, apply = set(), Pipeline._apply

    def watched(self, one, jaxpr, context):
        result = apply(self, one, jaxpr, context)
        names.update([name_of(one)] * (result is not jaxpr))
        return result

    with mock.patch.object(Pipeline, "_apply", watched):
        yield names


def check(case):
    """Returns the names of the passes that changed the program."""
    is_wide = case.payload in programs.WIDE_DTYPES
    with jax.enable_x64(is_wide), changes() as changed:
        calls = programs.inputs(case.payload, "float64" if is_wide else "float32")
        decorate = functools.partial(optimize, passes=case.passes, strict=case.strict, verify=True)
        (_check_effects if case.has_effects else _check_values)(case, decorate, calls)
    return changed | ({"EraseShapes"} if case.transform == "dynamic" else set())


def _check_effects(case, decorate, calls):
    def observe(decorate, calls):
        log = programs.Log()
        compiled = decorate(programs.as_function(case.program, log=log))
        results = jax.block_until_ready([compiled(*args) for args in calls])
        jax.effects_barrier()
        return results, [tag for tag, _ in log], [value for _, value in log], log.pure_calls

    got, want = observe(decorate, calls), observe(jax.jit, calls)
    with jax.disable_jit():
        results, order, logged, _ = observe(lambda fun: fun, calls[:2])
    assert got[1] == want[1] and got[1][: len(order)] == order
    assert got[3] >= want[3], "a pure callback was dropped"
    assert_close((got[0], got[2]), (want[0], want[2]))
    assert_close((got[0][:2], got[2][: len(order)]), (results, logged))


def _gradient(fun):
    def loss(*args):
        floats, payload = fun(*args)
        return jnp.sin(floats).sum(), payload

    return jax.grad(loss, 3, has_aux=True)


def _check_values(case, decorate, calls):
    transform = case.transform
    plain = programs.as_function(case.program, differentiable="grad" in transform)
    one_lane = _gradient(plain) if "grad" in transform else plain
    is_batched = "vmap" in transform or transform == "dynamic"
    whole = jax.vmap(one_lane) if is_batched else one_lane
    if transform.endswith("_outside"):
        fast = jax.jit((jax.vmap if is_batched else _gradient)(decorate(plain)))
    else:
        fast = decorate(whole, **({"dynamic": "lanes, ...", "buckets": [9]} if transform == "dynamic" else {}))

    # Batches in which the lanes differ, and in which all take one arm or the other.
    batches = [calls, calls[:1] * 7, calls[4:5] * 7]
    inputs = [jax.tree.map(lambda *x: jnp.stack(x), *batch) for batch in batches] if is_batched else calls
    got, jitted = [fast(*args) for args in inputs], jax.jit(whole)
    assert_close(got, [jitted(*args) for args in inputs])
    with jax.disable_jit():
        for i in (1, 3):
            assert_close(jax.tree.map(lambda x, i=i: x[i], got[0]) if is_batched else got[i], one_lane(*calls[i]))
