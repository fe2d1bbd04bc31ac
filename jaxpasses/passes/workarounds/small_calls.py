"""Ask an XLA before 0.12.2 to compile the marked loops as one kernel each. No pass can look into them afterwards."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import ONE_KERNEL
from jaxpasses.rewriting import Offer, Pass, Rule, Site
from jaxpasses.targets import Target
from jaxpasses.targets.model import one_kernel, releases


class SmallCalls(Pass):
    def _rules(self, target: Target) -> Sequence[Rule]:
        return [] if releases.compiles_loops_whole(target) else [Rule.for_each(ir.LOOPS, _ask)]


def _ask(loop: ir.Eqn, site: Site) -> Offer | None:
    if not ONE_KERNEL.is_on(loop) or site.context.differentiable:
        return None
    # In a shard_map, the last barrier gives all results one type.
    varying = frozenset[Any]().union(*map(ir.varying_axes, loop.invars))
    if any(ir.varying_axes(var) != varying for var in loop.outvars):
        return None
    eqns = [loop, *(eqn for body in ir.bodies(loop) for eqn in ir.walk(body.jaxpr))]
    # Calls that other repairs have added are inlined by XLA.
    if not all(eqn.primitive.name == "jit" or one_kernel.fits(eqn, site.target) for eqn in eqns):
        return None
    return Offer(functools.partial(_as_one_kernel, loop), loop.invars)


def _as_one_kernel(loop: ir.Eqn, *operands: Any) -> list[Any]:
    """XLA ends the process if such a call has a parameter that nothing reads, even if it has itself removed the reader.

    So the call also returns an element of each, and barriers hide what goes in and whether that is needed.
    """
    # A later release may not have this module.
    from jax.experimental.scheduling_groups import xla_metadata_call

    def run(*args: Any) -> tuple[list[Any], list[Any]]:
        return ir.bind(loop, args), [x.ravel()[0] for x in args]

    call = xla_metadata_call(run, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(call(*map(lax.optimization_barrier, operands)))[0]
