"""Store each KV cache in the order in which its products read it.

    loop(cache[b, s, h, d]: write at s, dot over batch b, h)   ->   loop(cache[b, h, s, d])

XLA otherwise transposes the whole cache for every token. Legal when every use of the cache inside a loop
can take the new order. The allocation and the prefill follow too, and callers see the shapes they gave.
"""

from __future__ import annotations

import dataclasses
import functools

from jaxpasses import ir
from jaxpasses.analysis import cost
from jaxpasses.analysis.caches import BufferGraph, Cache, Order
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.marks import KV_CACHE
from jaxpasses.context import Context
from jaxpasses.passes._base import Pass
from jaxpasses.passes._storage import Storage

# A cache that comes from the caller is transposed on the way in and out, which a few reads must repay.
_LEAST_READS = 4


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

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        if self.order is None and context.platform != "cpu":
            return jaxpr
        return ir.rewrite_everywhere(jaxpr, functools.partial(self._rewrite_body, context))

    def _rewrite_body(self, context: Context, jaxpr: ir.Jaxpr, scope: ir.Scope) -> ir.Jaxpr:
        loops = [eqn for eqn in jaxpr.eqns if eqn.primitive.name in ("scan", "while")]
        inside = {step.primitive.name for eqn in loops for body in ir.bodies(eqn) for step in ir.walk(body.jaxpr)}
        if scope.runs > 1 or "dot_general" not in inside or inside.isdisjoint(WRITES):
            return jaxpr
        graph = BufferGraph(jaxpr)
        plans: dict[Cache, dict[ir.Var, Order]] = {}
        for cache in graph.caches():
            is_known = any(cache.var in orders for orders in plans.values()) or KV_CACHE.is_on(cache.write)
            if not is_known and (order := self._order(cache, cost.machine(context.platform))):
                plans[cache] = graph.follow(cache.var, order)
        while plans:
            storage = Storage(plans)
            rewritten = storage.rewrite(jaxpr, loops[0])
            if not storage.obstacles:
                for cache, orders in plans.items():
                    old, new = list(ir.shape(cache.var)), _stored_shape(cache.var, orders[cache.var])
                    context.applied(cache.write, f"the cache {old} is stored as {new} and read in place")
                return rewritten
            for cache, eqn in storage.obstacles.items():
                use = f"{eqn.primitive.name} at {ir.short_source(eqn)}"
                context.missed(cache.write, f"the cache keeps its order, because {use} needs it that way")
                del plans[cache]
        return jaxpr

    def _order(self, cache: Cache, machine: cost.Machine) -> Order | None:
        shape, least_reads = ir.shape(cache.var), 2 if self.order else _LEAST_READS
        if not (ir.has_static_shape(cache.var) and ir.is_unsharded(cache.var)) or cache.reads < least_reads:
            return None
        others = [axis for axis in range(len(shape)) if axis not in (cache.sequence, cache.feature)]
        heads = others[-1:] if len(others) > 1 or others > [cache.sequence] else []
        axes = {"b": others[: len(others) - len(heads)], "h": heads, "s": [cache.sequence], "d": [cache.feature]}
        letters = self.order or ("bhds" if cache.feature < cache.sequence else "bhsd")
        order = tuple(axis for letter in letters for axis in axes[letter])
        # XLA drops an axis of size 1 before a product, and then copies the cache to write it twice.
        changes = order != tuple(range(len(shape))) or (1 in shape and self.order is None)
        return order if changes and (self.order or machine.traffic([cache.var]) > 2 * machine.kernel) else None


def _stored_shape(var: ir.Var, order: Order) -> list[int]:
    return [size for axis in order if (size := ir.shape(var)[axis]) != 1]
