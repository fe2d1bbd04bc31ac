"""End a scan or a counted loop once nothing that is read afterwards can change.

    scan(lambda x, done: (where(done, x, f(x)), done | test(x)))   ->   while not done.all(): ...

Legal for a loop without effects. Counters and later rows get the values that they would have had.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import effects, families
from jaxpasses.analysis.freezing import Freeze, find_freezes
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import EXITS_EARLY, LIVE_LANES, OWN_TEST, SPLIT_LOOP
from jaxpasses.emit.counted import Counted, TripState
from jaxpasses.rewriting import Hazard, Miss, Offer, Pass, Proposal, Rule, Site
from jaxpasses.rewriting.wording import memory_note, plural
from jaxpasses.targets import Gain, Target
from jaxpasses.targets.prices import loops


@dataclasses.dataclass(frozen=True)
class ExitEarly(Pass):
    """End a loop when a flag has frozen its results, when no later trip is read, or when its carry repeats.

    Attributes:
        every: How many trips lie between two tests. By default the tests take about 1.5% of the time.
    """

    every: int | None = None

    def __post_init__(self) -> None:
        if self.every is not None:
            self._require_at_least(1, "every", whole=True)

    def _rules(self, target: Target) -> Sequence[Rule]:
        min_gain = loops.MIN_GAIN if self.every is None else 0
        return [Rule.for_each(ir.LOOPS, self._propose, min_gain=min_gain, avoids=[SPLIT_LOOP])]

    def _propose(self, eqn: ir.Eqn, site: Site) -> Proposal:
        graph, loop = site.graph, ir.Loop(eqn)
        if EXITS_EARLY.is_on(eqn) or LIVE_LANES.is_on(eqn) or not all(map(_is_plain, (*eqn.invars, *eqn.outvars))):
            return None
        counted = Counted.of(loop, graph)
        if counted is None or (self.every is None and not loops.is_worth_a_look(loop, site.target)):
            return None
        body = graph.enter(ir.bodies(eqn)[-1])
        read = [i for i, var in enumerate(eqn.outvars) if graph.order.is_read(var)]
        freezes = sorted(
            find_freezes(loop, body, read, counted.steps, loops.MOST_FLAGS), key=lambda one: bool(one.erasing)
        )
        if not effects.is_pure(eqn, differentiable=False):
            return Miss("this loop makes every trip, since it has an effect") if freezes else None
        rewrites = [self._frozen(counted, freeze, site.target) for freeze in freezes]
        if _repeats_itself(counted, body):
            rewrites.append(self._settled(counted, site.target))
        allowed = [one for one in rewrites if not site.need_for_nans(one)]
        paying = [one for one in allowed if one.price and site.pays(one.price(site.target))]
        return paying[0] if paying else rewrites[0] if freezes else None

    def _frozen(self, counted: Counted, freeze: Freeze, target: Target) -> Offer:
        loop, trips = counted.loop, loops.trips_at_best(counted.loop)
        test = functools.partial(loops.time_to_test, freeze.eqns, freeze.flags, loop)
        if freeze.is_scheduled:
            block = loops.trips_to_test_at_once(freeze.eqns, freeze.flags, trips)
            build = functools.partial(_until_last_needed, counted, freeze, block)
            remark = "this loop ends after the last trip that can change its results"
            return _rewrite(
                counted, build, remark, lambda on: loops.shortening(test(on), trips, block, loop, on), freeze.erasing
            )
        size = self.every or loops.block(test(target), loop, target)
        build = functools.partial(_until_frozen, counted, freeze, size)
        remark = f"this loop ends once its flags have frozen its results; tested every {_trips(size)}"
        return _rewrite(
            counted, build, remark, lambda on: loops.exiting(test(on), trips, loop, on, has_flag=True), freeze.erasing
        )

    def _settled(self, counted: Counted, target: Target) -> Offer:
        loop, trips = counted.loop, loops.trips_at_best(counted.loop)
        test = functools.partial(loops.time_to_compare, [carry.old for carry in _state(counted)])
        size = self.every or loops.block(test(target), loop, target)
        build = functools.partial(_until_repeated, counted, size)
        remark = f"this loop ends if its carry repeats bit for bit; tested every {_trips(size)}"
        remark += memory_note(sum(ir.nbytes(carry.old) for carry in _state(counted)), "the carry to compare with")
        return _rewrite(counted, build, remark, lambda on: loops.exiting(test(on), trips, loop, on, has_flag=False))


def _rewrite(
    counted: Counted,
    build: Callable[[ir.Values], Sequence[Any]],
    remark: str,
    price: Callable[[Target], Gain],
    erasing: Sequence[ir.Eqn] = (),
) -> Offer:
    # On several devices, asking whether all flags agree would be a collective.
    hazards = Hazard.NO_DERIVATIVE | Hazard.INDEXES | (Hazard.DROPS_NAN if erasing else Hazard.NONE)
    return Offer.replaying(build, counted.inputs, remark, price=price, hazards=hazards, erasing=erasing)


def _trips(count: int) -> str:
    return plural(count, "trip").removeprefix("1 ")


def _is_plain(atom: ir.Atom) -> bool:
    return ir.is_ref(atom) or (ir.is_unsharded(atom) and ir.has_static_shape(atom))


def _state(counted: Counted) -> list[ir.Carry]:
    return [carry for carry in counted.loop.carries if carry.number not in counted.steps and carry.new is not carry.old]


def _repeats_itself(counted: Counted, body: Graph) -> bool:
    """Whether a trip depends on nothing but a state that could come to rest."""
    loop, order = counted.loop, body.order
    counters = [loop.carries[number] for number in counted.steps]
    if any(len(order.readers[one.old]) > 1 or one.old in order.results for one in counters):
        return False
    if any(order.readers[one.new] or loop.body.outvars.count(one.new) > 1 for one in counters):  # type: ignore[index]
        return False
    is_comparable = all(ir.has_dtype(carry.old, jnp.number, jnp.bool_) for carry in _state(counted))
    return is_comparable and not loop.slices and families.RANDOM.isdisjoint(ir.primitives_within(loop.body))


def _holds(counted: Counted, freeze: Freeze, outer: ir.Values, carry: Sequence[Any], slices: Sequence[Any]) -> Any:
    values = ir.Values.entering(counted.loop.body, [*counted.constants(outer), *carry, *slices])
    values.replay(freeze.eqns)
    flags = values[freeze.flags]
    holds = flags == jnp.asarray(freeze.value, ir.dtype(freeze.flags))
    if freeze.needs_plus_zero:
        with OWN_TEST.scope():
            holds &= _bits(flags) == 0
    return holds.all()


def _until_last_needed(counted: Counted, freeze: Freeze, block: int, values: ir.Values) -> list[Any]:
    """Search back from the end, `block` trips at a time, for the last trip that is not idle."""
    start, length = counted.begin(values), counted.length(values)

    def needs(trip: Any) -> Any:
        """How many trips must be made for the sake of this one."""
        is_idle = _holds(counted, freeze, values, counted.counted_on(start, trip).carry, counted.slices(values, trip))
        return jnp.where(is_idle, 0, trip + 1)

    def search(state: tuple[Any, Any]) -> tuple[Any, Any]:
        first = jnp.maximum(state[0] - block, 0)
        needed = needs(first) if block == 1 else jax.vmap(needs)(first + lax.iota(jnp.int32, block)).max()
        return first, needed | none

    none = ir.varying_like(jnp.int32(0), counted.inputs)
    if block == length:
        _, needed = search((jnp.int32(length), none))
    else:
        with EXITS_EARLY.scope():
            _, needed = lax.while_loop(lambda s: (s[0] > 0) & (s[1] == 0), search, (jnp.int32(length), none))
    # One idle trip is made, since it gives the rows and the results that all later ones would.
    return counted.finish(values, counted.run_until(values, start, jnp.minimum(needed + 1, length)), period=1)


def _until_frozen(counted: Counted, freeze: Freeze, size: int, values: ir.Values) -> list[Any]:
    def block(state: TripState) -> tuple[TripState, Any]:
        is_frozen = _holds(counted, freeze, values, state.carry, counted.slices(values, state.trips))
        return counted.run_block(values, state, size, jnp.minimum(size, length - state.trips)), is_frozen

    length = counted.length(values)
    return counted.finish(values, _until_done(block, counted, values), period=1)


def _until_repeated(counted: Counted, size: int, values: ir.Values) -> list[Any]:
    """A state that comes back after a block comes back after each. So whole blocks must be what is left."""

    def block(old: TripState) -> tuple[TripState, Any]:
        trips = (length - old.trips - 1) % size + 1
        new = counted.run_block(values, old, size, trips)
        with OWN_TEST.scope():
            same = [(_bits(old.carry[one.number]) == _bits(new.carry[one.number])).all() for one in _state(counted)]
        return new, functools.reduce(jnp.logical_and, same, trips == size)

    length = counted.length(values)
    return counted.finish(values, _until_done(block, counted, values), period=size)


def _until_done(block: Callable[[TripState], tuple[TripState, Any]], counted: Counted, values: ir.Values) -> TripState:
    length, not_yet = counted.length(values), ir.varying_like(jnp.bool_(False), counted.inputs)

    def step(state: tuple[TripState, Any]) -> tuple[TripState, Any]:
        after, is_done = block(state[0])
        return after, is_done | not_yet

    with EXITS_EARLY.scope():
        return lax.while_loop(lambda s: ~s[1] & (s[0].trips < length), step, (counted.begin(values), not_yet))[0]


def _bits(value: Any) -> Any:
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        return _bits(jnp.stack([value.real, value.imag]))
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    return lax.bitcast_convert_type(value, jnp.dtype(f"uint{jnp.finfo(value.dtype).bits}"))
