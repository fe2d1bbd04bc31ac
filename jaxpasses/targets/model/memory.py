"""Which values take scratch memory at the same time, and how much memory there is."""

from __future__ import annotations

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.targets.model import fusion, releases
from jaxpasses.targets.model.rates import Rates

# A value, and the equation that makes it.
Held = tuple[ir.Var, ir.Eqn]

# For a platform that has no device here: an H100's memory, and a small TPU's.
_ASSUMED_BYTES = {"tpu": 16e9, "gpu": 80e9}
# A CPU gives these to YNNPACK, with as much of the work before them as that knows.
_IN_THE_LIBRARY = frozenset({"dot_general", "reduce_max", "reduce_min", "reduce_sum"})
_KNOWN_TO_THE_LIBRARY = (_IN_THE_LIBRARY | families.IDENTICAL | families.MODERATE_ELEMENTWISE - {"rem"}).union(
    """abs add add_any broadcast_in_dim convert_element_type expm1 floor integer_pow log1p max min mul neg pow sign
    square sub transpose""".split()
)


@functools.cache
def capacity(platform: str) -> float:
    """The bytes of one device's memory."""
    if platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 16e9
    stats = jax.local_devices()[0].memory_stats() if jax.default_backend() == platform else None
    return (stats or {}).get("bytes_limit", _ASSUMED_BYTES.get(platform, _ASSUMED_BYTES["gpu"]))


def is_held(var: ir.Var, jaxpr: Any, target: Rates) -> bool:
    """Whether a large value of this body gets a buffer of its own."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    kernels = fusion.fusion_of(jaxpr)
    if var not in kernels.producer or fusion.is_same_memory(kernels.producer[var]):
        return False
    return var not in kernels.fused or (target.platform == "cpu" and var in _given_to_the_library(jaxpr))


@ir.per_jaxpr
def _given_to_the_library(jaxpr: Any) -> set[ir.Var]:
    """What a CPU stores for a reduction, because YNNPACK cannot compute it."""
    producer, found = fusion.fusion_of(jaxpr).producer, set()
    pending = [eqn for eqn in jaxpr.eqns if eqn.primitive.name in _IN_THE_LIBRARY - {"dot_general"}]
    seen = set(pending)
    for eqn in pending:
        for var in ir.variables(eqn.invars):
            if (maker := producer.get(var)) is None or maker in seen:
                continue
            seen.add(maker)
            if not _is_known_to_the_library(maker):
                found.add(var)
            elif maker.primitive.name not in _IN_THE_LIBRARY:
                pending.append(maker)
    return found


def _is_known_to_the_library(eqn: ir.Eqn) -> bool:
    name = eqn.primitive.name
    return name in _KNOWN_TO_THE_LIBRARY or (name in ("sin", "cos") and releases.vectorizes_trigonometry())


def is_streamed(eqns: Sequence[ir.Eqn], outputs: Sequence[ir.Var], target: Rates) -> bool:
    """Whether XLA runs this work well in blocks of its own.

    It does for one reduction of such work as YNNPACK knows. A product must read an exponential or a softmax.
    """
    if target.platform != "cpu" or len(outputs) > 1 or not all(map(_is_known_to_the_library, eqns)):
        return False
    if not all(ir.has_dtype(eqn.outvars[0], jnp.floating) for eqn in eqns):
        return False
    makers: dict[ir.Atom, ir.Eqn] = {var: eqn for eqn in eqns for var in eqn.outvars}
    products = [eqn for eqn in eqns if eqn.primitive.name == "dot_general"]
    if not (fed := [makers[var] for eqn in products for var in ir.variables(eqn.invars) if var in makers]):
        return True
    numerators = [makers.get(eqn.invars[0], eqn) if eqn.primitive.name == "div" else eqn for eqn in fed]
    starts_there = sum(eqn.primitive.name in _IN_THE_LIBRARY for eqn in eqns) > 1
    is_fused = starts_there and all(eqn.primitive.name == "exp" for eqn in numerators)
    is_fused &= not any(eqn.primitive.name == "transpose" for eqn in eqns)
    is_batched = any(eqn.params["dimension_numbers"][1][0] for eqn in products)
    return is_fused and (len(products) == 1 or is_batched or releases.streams_products_quickly())


def held_at_peak(jaxpr: Any, target: Rates) -> list[Held]:
    """The values in scratch memory when it is fullest, largest first."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    results = set(map(fusion.fusion_of(jaxpr).in_memory_as, ir.variables(jaxpr.outvars)))

    def within(eqn: ir.Eqn) -> list[Held]:
        return max((held_at_peak(body.jaxpr, target) for body in ir.bodies(eqn)), key=bytes_of, default=[])

    eqns = _by_depth(jaxpr.eqns) if target.platform == "cpu" else jaxpr.eqns
    return at_peak(eqns, lambda var: var not in results and is_held(var, jaxpr, target), within)


def _by_depth(eqns: Sequence[ir.Eqn]) -> list[ir.Eqn]:
    """A CPU starts each kernel as early as it can, so values that do not depend on each other share no buffer."""
    of_value: dict[ir.Var, int] = {}
    depths = {}
    for eqn in eqns:
        depths[eqn] = 1 + max((of_value.get(var, 0) for var in ir.variables(eqn.invars)), default=0)
        of_value.update(dict.fromkeys(eqn.outvars, depths[eqn]))
    return sorted(eqns, key=depths.__getitem__)


def at_peak(
    eqns: Sequence[ir.Eqn], is_stored: Callable[[ir.Var], bool], within: Callable[[ir.Eqn], list[Held]] = lambda _: []
) -> list[Held]:
    """A value lives until the last kernel that reads it, be that through values that are fused."""
    last: dict[ir.Var, int] = collections.defaultdict(int)
    lives = []
    for place, eqn in reversed(list(enumerate(eqns))):
        stored = [var for var in eqn.outvars if is_stored(var)]
        lives += [(place, max(last[var], place), (var, eqn)) for var in stored]
        lives += [(place, place, held) for held in within(eqn)]
        is_kernel = stored or eqn.primitive.name not in families.FUSIBLE
        runs_at = place if is_kernel else max([place, *(last[var] for var in eqn.outvars)])
        # Elementwise work and writes take over the buffer of an operand that ends there.
        takes_over = stored and eqn.primitive.name in families.ELEMENTWISE | families.WRITES
        for var in ir.variables(eqn.invars):
            last[var] = max(last[var], runs_at - bool(takes_over and ir.nbytes(var) == ir.nbytes(stored[0])))
    changes = [0] * (len(eqns) + 1)
    for start, end, (var, _) in lives:
        changes[start] += ir.nbytes(var)
        changes[end + 1] -= ir.nbytes(var)
    totals = list(itertools.accumulate(changes))
    peak = totals.index(max(totals))
    return sorted((held for start, end, held in lives if start <= peak <= end), key=lambda held: -ir.nbytes(held[0]))


def bytes_of(held: Iterable[Held]) -> int:
    return sum(ir.nbytes(var) for var, _ in held)
