"""Rough run times, for telling work that is worth skipping from work that is not."""

from __future__ import annotations

import dataclasses
import math
import statistics
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform's costs, in seconds."""

    platform: str
    flop: float  # in a matrix product
    element: float  # a cheap elementwise operation, fused with others
    byte: float  # to or from memory
    kernel: float  # starting an operation that is not fused
    branch: float  # entering a cond, or one more trip of a while loop
    of_branches: Callable[[list[float]], float] = statistics.fmean
    _bodies: weakref.WeakKeyDictionary[Any, float] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary, init=False, compare=False, repr=False
    )

    def traffic(self, atoms: Iterable[ir.Atom]) -> float:
        """The time to write these values to memory, or to read them."""
        return self.byte * sum(map(ir.nbytes, atoms))

    def total(self, eqns: Iterable[ir.Eqn]) -> float:
        return sum(map(self.seconds, eqns))

    def launches(self, eqns: Sequence[ir.Eqn]) -> float:
        """The part of the total that does not shrink with the arrays."""
        return dataclasses.replace(self, flop=0, element=0, byte=0).total(eqns)

    def longest(self, eqns: Iterable[ir.Eqn]) -> float:
        """The total if every cond takes its dearest branch."""
        return dataclasses.replace(self, of_branches=max).total(eqns)

    def seconds(self, eqn: ir.Eqn) -> float:
        name = eqn.primitive.name
        if name in families.VIEWS:
            return 0.0
        if name in families.ELEMENTWISE:
            weight = 1 if name in families.CHEAP_ELEMENTWISE else 20 if name in families.MODERATE_ELEMENTWISE else 70
            # Even a scalar takes a whole vector instruction.
            return self.element * weight * max(ir.size(eqn.outvars[0]), 8)
        inner = [self.body_time(jaxpr) for jaxpr in ir.nested_jaxprs(eqn)] if name != "dot_general" else []
        if name in ("scan", "while"):
            return ir.trip_count(eqn) * (self.overhead(eqn) + sum(inner))
        if name == "cond":
            return self.overhead(eqn) + self.of_branches(inner)
        if inner and name not in families.SCATTERS and not name.startswith("reduce"):
            return sum(inner)
        return self.kernel + self._kernel(eqn)

    def hoisted(self, graph: Graph) -> set[int]:
        """The work that XLA moves out of a loop. Inside a branch it would run on every iteration."""
        if graph.scope.invariant is None:
            return set()
        invariant = graph.order.loop_invariant(graph.scope.invariant)
        return {node for node in invariant if graph.eqns[node].primitive.name not in families.VIEWS}

    def overhead(self, eqn: ir.Eqn) -> float:
        """The time to enter the body of a loop, cond or call once."""
        return {"scan": self.kernel, "while": self.branch, "cond": self.branch}.get(eqn.primitive.name, 0.0)

    def body_time(self, jaxpr: Any) -> float:
        if jaxpr not in self._bodies:
            self._bodies[jaxpr] = self.total(jaxpr.eqns)
        return self._bodies[jaxpr]

    def _kernel(self, eqn: ir.Eqn) -> float:
        name, operands = eqn.primitive.name, eqn.invars
        produced = sum(map(ir.size, eqn.outvars))
        if name == "dynamic_update_slice":
            return self.traffic(operands[1:])
        if name in families.SCATTERS:
            return 20 * self.element * sum(map(ir.size, operands[1:]))
        if name == "gather":
            return 20 * self.element * ir.size(operands[1]) + self.traffic(eqn.outvars)
        if name in families.REDUCTIONS:
            return (25 if name.startswith("arg") else 3) * self.element * ir.size(operands[0])
        if name in families.RANDOM:
            return 10 * self.kernel + 70 * self.element * produced
        memory = self.traffic([*operands, *eqn.outvars])
        if name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            depth = ir.count(ir.shape(operands[0])[axis] for axis in contracted)
            return max(memory, 2 * self.flop * produced * depth)
        if name == "conv_general_dilated":
            features = ir.count([ir.shape(operands[1])[eqn.params["dimension_numbers"].rhs_spec[0]]])
            return max(memory, 2 * self.flop * produced * ir.size(operands[1]) / max(features, 1))
        if name in families.FACTORIZATIONS:
            return memory + 5 * self.flop * ir.size(operands[0]) * ir.count(ir.shape(operands[0])[-1:])
        elements = ir.size(operands[0]) if operands else 0
        if name in families.CUMULATIVE or name == "top_k":
            return memory + 50 * self.element * elements
        if name in ("sort", "fft"):
            return memory + (200 if name == "sort" else 10) * self.element * elements * math.log2(elements + 1)
        return memory


_TARGETS = {
    "cpu": Target("cpu", flop=7e-12, element=5e-11, byte=4e-11, kernel=2e-7, branch=5e-7),
    # Not measured. A cond is dear on both: a GPU waits for the host to read the predicate.
    "gpu": Target("gpu", flop=2e-14, element=1e-13, byte=5e-13, kernel=3e-6, branch=5e-5),
    "tpu": Target("tpu", flop=1e-14, element=3e-13, byte=1e-12, kernel=1e-6, branch=2e-5),
}


def for_platform(platform: str) -> Target:
    """The costs of a platform. One that we do not know gets the most cautious."""
    return _TARGETS.get(platform, _TARGETS["gpu"])
