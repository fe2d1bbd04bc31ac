"""Store each KV cache in the order in which its products read it.

    loop(cache[b, s, h, d]: write at s, dot over batch b, h)   ->   loop(cache[b, h, s, d])

XLA otherwise transposes the whole cache for every token. Legal when every use of the cache inside a loop
can take the new order. The allocation and the prefill follow too, and callers see the shapes they gave.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.marks import KV_CACHE
from jaxpasses.passes.layout.caches import BufferGraph, Cache, Order
from jaxpasses.passes.layout.merged_heads import with_heads_apart
from jaxpasses.passes.layout.storage import Storage
from jaxpasses.rewriting import Miss, Note, Offer, Pass, Rule, Site
from jaxpasses.rewriting.wording import named
from jaxpasses.targets import Target
from jaxpasses.targets.prices import layouts


@dataclasses.dataclass(frozen=True)
class TransposeKVCache(Pass):
    """Keep each cache in the axis order that is fastest to read, without its axes of size 1.

    Attributes:
        order: The order to use on any platform: "bhsd", "bshd" or another arrangement of batch, heads,
            sequence and head dimension. By default CPU uses "bhsd" and other platforms are left alone.
    """

    order: str | None = None

    def __post_init__(self) -> None:
        if self.order is not None:
            letters = "".join(filter(str.isalpha, str(self.order))).lower()
            if sorted(letters) != sorted("bhsd"):
                raise ValueError(f"TransposeKVCache: order must arrange the letters b, h, s and d, not {self.order!r}")
            object.__setattr__(self, "order", letters)

    def _rules(self, target: Target) -> Sequence[Rule]:
        if self.order is None and not layouts.reorders_caches(target):
            return []
        # A cache is followed from the outermost loop's body into all that it holds.
        proposers = self._split_heads, self._propose
        return [Rule(ir.LOOPS, propose, enters=lambda eqn: ir.trip_count(eqn) <= 1) for propose in proposers]

    def _split_heads(self, site: Site) -> Iterator[Offer]:
        factors: dict[ir.Var, tuple[int, int]] = {}
        for cache, sizes, values in BufferGraph(site.graph).merged_caches() if _may_hold_a_cache(site) else ():
            is_plain = all(ir.has_static_shape(var) and ir.is_unsharded(var) for var in values)
            if is_plain and not KV_CACHE.is_on(cache.write) and self._is_worth_it(cache, site):
                factors |= dict.fromkeys(values, sizes)
        if factors:
            yield with_heads_apart(site.graph, factors, site.matches[0])

    def _propose(self, site: Site) -> Iterator[Offer | Miss]:
        graph, loops = site.graph, site.matches
        if not _may_hold_a_cache(site):
            return
        buffers = BufferGraph(graph)
        plans: dict[Cache, dict[ir.Var, Order]] = {}
        for cache in buffers.caches():
            is_known = KV_CACHE.is_on(cache.write) or any(cache.var in orders for orders in plans.values())
            if not is_known and (order := self._order(cache, site)):
                plans[cache] = buffers.follow(cache.var, order)

        # Only replaying the program shows which uses cannot take the new order.
        nodes = range(len(graph.eqns))
        inputs, outputs = ir.free_variables(graph.eqns), graph.order.escaping(nodes)
        while plans:
            storage = Storage(plans)
            code = storage.trace(graph.eqns, inputs, outputs, loops[0])
            if not storage.obstacles:
                notes = [_describe(cache, orders[cache.var]) for cache, orders in plans.items()]
                yield Offer(code, inputs, at=loops[0], replaces=nodes, outputs=outputs, notes=notes)
                return
            for cache, eqn in storage.obstacles.items():
                # Whole numbers that a loop writes and multiplies are more likely a board than keys and values.
                if ir.has_dtype(cache.var, jnp.floating):
                    reason = f"the buffer written here keeps its order, because {named(eqn)} needs it that way"
                    yield Miss(reason, at=cache.write)
                del plans[cache]

    def _order(self, cache: Cache, site: Site) -> Order | None:
        """How to store a cache, unless it is best left as it is."""
        if not ir.has_static_shape(cache.var) or not ir.is_unsharded(cache.var) or not self._is_worth_it(cache, site):
            return None
        shape = ir.shape(cache.var)
        present = tuple(range(len(shape)))
        if self.order is not None:
            order = _arranged(cache, self.order)
            return order if order != present else None
        order = _arranged(cache, layouts.cache_order(feature_first=cache.feature < cache.sequence))
        # XLA drops an axis of size 1 before a product, and then copies the cache to write it twice.
        return order if order != present or 1 in shape else None

    def _is_worth_it(self, cache: Cache, site: Site) -> bool:
        if self.order is not None:
            return cache.reads >= layouts.LEAST_READS_OF_A_GIVEN_ORDER
        return cache.reads >= layouts.LEAST_CACHE_READS and site.pays(layouts.reordering(cache.var, site.target))


def _may_hold_a_cache(site: Site) -> bool:
    inside = set().union(*(ir.primitives_within(ir.Loop(eqn).body) for eqn in site.matches))
    return "dot_general" in inside and not inside.isdisjoint(WRITES)


def _arranged(cache: Cache, letters: str) -> Order:
    others = [axis for axis in range(len(ir.shape(cache.var))) if axis not in (cache.sequence, cache.feature)]
    has_heads = len(others) > 1 or any(axis > cache.sequence for axis in others)
    batch, heads = (others[:-1], others[-1:]) if has_heads else (others, [])
    axes = {"b": batch, "h": heads, "s": [cache.sequence], "d": [cache.feature]}
    return tuple(axis for letter in letters for axis in axes[letter])


def _describe(cache: Cache, order: Order) -> Note:
    shape = list(ir.shape(cache.var))
    stored = [shape[axis] for axis in order if shape[axis] != 1]
    return Note(cache.write, f"the buffer {shape} is stored as {stored} and read in place")
