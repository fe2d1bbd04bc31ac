"""Find loops whose attentions read more of their caches from trip to trip."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import effects, families
from jaxpasses.analysis.freezing import find_freezes
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit.counted import Counted
from jaxpasses.passes.attention import indices
from jaxpasses.passes.attention.windowed import Windowed
from jaxpasses.targets.prices.loops import MOST_FLAGS

# The masks are computed once more, to test them ahead of the trips.
_CHEAP = families.FUSIBLE | families.REDUCTIONS | families.CUMULATIVE | families.WRITES | {"gather"}
_OVERWRITING = frozenset({"dynamic_update_slice", "scatter"})


@dataclasses.dataclass(frozen=True)
class Decoding:
    """A loop, the graph of its body, and attentions of one length in it. `counted` is for a scan."""

    loop: ir.Loop
    counted: Counted | None
    body: Graph
    attentions: Sequence[Windowed]

    @staticmethod
    def of(loop: ir.Loop, outer: Graph, body: Graph, attentions: Sequence[Windowed]) -> Decoding | None:
        """Keeps the attentions for which the loop can be split, if there are any."""
        fixed, by_length, taken = indices.invariants(loop, body), collections.defaultdict(list), set[int]()
        for one in attentions:
            is_cheap = all(eqn.primitive.name in _CHEAP for eqn in _makers(one.mask_sources, body))
            varies = not all(var in fixed for var in one.mask_sources)
            if is_cheap and varies and taken.isdisjoint(one.attention.nodes) and _can_run_last(one, body):
                by_length[one.attention.length].append(one)
                taken.update(one.attention.nodes)
        counted = Counted.of(loop, outer)
        if not by_length or (loop.is_scan and counted is None) or not _may_repeat_a_trip(loop):
            return None
        if counted and _may_end_early(counted, outer, body):
            return None
        return Decoding(loop, counted if loop.is_scan else None, body, by_length[max(by_length)])

    @functools.cached_property
    def to_masks(self) -> list[ir.Eqn]:
        return _makers([var for one in self.attentions for var in one.mask_sources], self.body)

    @property
    def follows_counters(self) -> bool:
        """Whether the masks of later trips are known without making the earlier ones."""
        read = set(ir.free_variables(self.to_masks, [var for one in self.attentions for var in one.mask_sources]))
        changing = [carry for carry in self.loop.carries if carry.old in read and carry.new is not carry.old]
        return self.counted is not None and all(carry.number in self.counted.steps for carry in changing)

    @functools.cached_property
    def held_back(self) -> list[ir.Carry]:
        """The carries that must keep their old values if a trip is to be made again."""
        order = self.body.order
        unsure = order.descendants(node for one in self.attentions for node in one.attention.nodes)
        changing = [carry for carry in self.loop.carries if carry.new is not carry.old]
        return [carry for carry in changing if not self._is_overwritten_alike(carry, unsure)]

    def _is_overwritten_alike(self, carry: ir.Carry, unsure: set[int]) -> bool:
        """A cache is read only after its write, and a second attempt writes to the same places."""
        order, test = self.body.order, self.loop.test
        if test and any(carry.tested is x for x in (*test.outvars, *ir.free_variables(test.eqns))):
            return False
        value, is_written_later = carry.new, False
        while value is not carry.old:
            eqn = self.body.producer(value)
            if eqn is None or not (eqn.primitive.name in _OVERWRITING or _only_reshapes(eqn)):
                return False
            if eqn.primitive.name in _OVERWRITING:
                places = eqn.invars[1:2] if eqn.primitive.name == "scatter" else eqn.invars[2:]
                if not unsure.isdisjoint(order.producers(places)):
                    return False
                is_written_later = True
            value = eqn.invars[0]
            if is_written_later and not self._is_read_once(value):
                return False
        return True

    def _is_read_once(self, atom: ir.Atom) -> bool:
        if not isinstance(atom, ir.Var) or atom in self.body.order.results:
            return False
        return sum(x is atom for eqn in self.body.users(atom) for x in eqn.invars) == 1


def _only_reshapes(eqn: ir.Eqn) -> bool:
    """Whether it leaves all elements in their order."""
    is_view = eqn.primitive.name in ("broadcast_in_dim", "reshape", "slice", "squeeze")
    transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    return is_view and not transposes and ir.size(eqn.invars[0]) == ir.size(eqn.outvars[0])


def _makers(variables: Sequence[ir.Var], body: Graph) -> list[ir.Eqn]:
    return [body.eqns[node] for node in sorted(body.order.ancestors(body.order.producers(variables)))]


def _can_run_last(windowed: Windowed, body: Graph) -> bool:
    """Whether all of an attention can stand in the place of its last equation."""
    nodes = windowed.attention.nodes
    readers = {node for var in windowed.outputs for node in body.order.readers[var]}
    return all(node > nodes[-1] for node in readers.difference(nodes))


def _may_repeat_a_trip(loop: ir.Loop) -> bool:
    """The numbers of a trip that has failed could keep an inner loop from ending. All devices must fail together."""
    atoms = *loop.eqn.invars, *loop.eqn.outvars
    is_plain = all(ir.is_unsharded(x) and ir.has_static_shape(x) and not ir.varying_axes(x) for x in atoms)
    is_pure = effects.is_pure(loop.eqn, differentiable=False) and not effects.holds_undeclared_effect(loop.body)
    return is_plain and is_pure and not loop.lanes and not any(map(effects.may_hang, loop.body.eqns))


def _may_end_early(counted: Counted, outer: Graph, body: Graph) -> bool:
    """`ExitEarly` can gain more from such a loop, and only while it is whole."""
    read = [i for i, var in enumerate(counted.loop.eqn.outvars) if outer.order.is_read(var)]
    return any(not freeze.is_scheduled for freeze in find_freezes(counted.loop, body, read, counted.steps, MOST_FLAGS))
