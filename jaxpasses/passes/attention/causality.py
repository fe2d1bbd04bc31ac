"""Prove that each position of a value depends only on the same and earlier positions of a buffer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.bounds import bounds
from jaxpasses.passes.attention import exactness
from jaxpasses.passes.attention.softmax import Attention, Obstacle, match_attention

# Work from here on is worth keeping. What comes before, such as a mask made of the tokens, runs as it was written.
_DEAR = frozenset({"conv_general_dilated", "dot_general", "gather", "scan"})
_MOST_ROUNDS = 4


@dataclasses.dataclass(frozen=True)
class Fact:
    """How a value depends on the buffer and on the trip.

    Attributes:
        lags: Along each of these axes, position `p` depends on the buffer up to `p - lag`. Of two, the later counts.
        is_dear: Whether it comes of dear work on the buffer.
        broken: What makes it depend on the buffer in some other way.
        unsteady: What makes it change from trip to trip even where the buffer does not.
    """

    lags: Mapping[int, int] = dataclasses.field(default_factory=dict)
    is_dear: bool = False
    broken: Obstacle | None = None
    unsteady: Obstacle | None = None

    def shifted(self, by: int) -> Fact:
        """With an axis more or less in front."""
        return dataclasses.replace(self, lags={axis + by: lag for axis, lag in self.lags.items()})


_STEADY = Fact()


class Causality:
    """The facts of one body.

    Attributes:
        attentions: The causal attentions, each with the axis of its queries in the softmax.
        inner: For each scan on the way, such as one over layers, the facts of its body.
    """

    def __init__(self, graph: Graph, length: int, given: Mapping[ir.Var, Fact]) -> None:
        self.graph, self.length, self._facts = graph, length, dict(given)
        self.attentions: dict[ir.Var, tuple[Attention, int]] = {}
        self.inner: dict[int, Causality] = {}
        matches = (match_attention(eqn, graph) for eqn in graph.eqns if eqn.primitive.name == "exp")
        self._attention_at = {node: found for found in matches if found for node in found.labels}
        for node, eqn in enumerate(graph.eqns):
            if not given.keys() >= set(eqn.outvars):
                self._facts.update(zip(eqn.outvars, self._of_results(node)))

    def __getitem__(self, atom: ir.Atom) -> Fact:
        return self._facts.get(atom, _STEADY) if isinstance(atom, ir.Var) else _STEADY

    def aligned_axis(self, atom: ir.Atom) -> int | None:
        """The one axis of a value that runs along the buffer, with its length and no look ahead."""
        lags = self[atom].lags
        axes = [axis for axis, lag in lags.items() if lag >= 0 and ir.shape(atom)[axis] == self.length]
        return axes[0] if len(axes) == len(lags) == 1 else None

    def _of_results(self, node: int) -> list[Fact]:
        eqn = self.graph.eqns[node]
        facts = [self[atom] for atom in eqn.invars]
        is_reached = any(fact.lags or fact.broken for fact in facts)
        base = Fact(
            is_dear=any(fact.is_dear for fact in facts) or (is_reached and eqn.primitive.name in _DEAR),
            broken=next((fact.broken for fact in facts if fact.broken), None),
            unsteady=next((fact.unsteady for fact in facts if fact.unsteady), None),
        )
        if is_reached and not any(fact.unsteady and (fact.lags or fact.broken) for fact in facts) and base.unsteady:
            base = dataclasses.replace(base, unsteady=Obstacle(eqn, "reads a value that changes on every trip"))
        if not is_reached or base.broken:
            return [base] * len(eqn.outvars)
        found = self._by_labels(node, facts)
        if isinstance(found, Obstacle) and eqn.primitive.name == "scan":
            return self._through_scan(node, facts, base)
        if isinstance(found, Obstacle):
            return [dataclasses.replace(base, broken=found)] * len(eqn.outvars)
        return [dataclasses.replace(base, lags=lags) for lags in found]

    def _by_labels(self, node: int, facts: Sequence[Fact]) -> list[dict[int, int]] | Obstacle:
        eqn, mixes = self.graph.eqns[node], Obstacle(self.graph.eqns[node], "mixes the positions")
        signature, lags = self.graph.axes[eqn], dict[Any, int]()
        for atom, fact, labels in zip(eqn.invars, facts, signature.operands):
            for axis, lag in fact.lags.items():
                label = labels[axis]
                if label is None or signature.blocks[label] != ir.shape(atom)[axis]:
                    return _shifted(eqn, facts, axis) or mixes
                lags[label] = min(lag, lags.get(label, lag))
        results = [{axis: lags[name] for axis, name in enumerate(names) if name in lags} for names in signature.results]
        sizes = (
            ir.shape(var)[axis] == signature.blocks[names[axis] or 0]
            for var, names, own in zip(eqn.outvars, signature.results, results)
            for axis in own
        )
        if not all(sizes) or len(lags) > 2:
            return mixes
        if len(lags) == 2 and not all(lag >= 0 and signature.blocks[name] == self.length for name, lag in lags.items()):
            return Obstacle(eqn, "looks ahead")
        if len(lags) == 2:
            results = [dict.fromkeys(own, 0) for own in results]
        if all(len(own) == len(lags) for own in results):
            return results
        if signature.inner or len(lags) != 2 or len(results[0]) != 1:
            return mixes
        (queries,), (keys,) = (
            [name for name in lags if (name in signature.results[0]) == kept] for kept in (True, False)
        )
        return self._obstacle_to_sum(node, queries, keys) or results

    def _obstacle_to_sum(self, node: int, queries: int, keys: int) -> Obstacle | None:
        """A sum over the keys is causal if those after a query add nothing to it."""
        eqn, attention = self.graph.eqns[node], self._attention_at.get(node)
        if attention and attention.labels[node] == keys:
            if attention.peak not in self.attentions and eqn.primitive.name == "reduce_max":
                if attention.hiding.doubt:
                    return attention.obstacle
                if not self._hides_later_keys(attention, queries):
                    return Obstacle(attention.exp, "has a mask that looks ahead, or that is not known before the loop")
                self.attentions[attention.peak] = attention, queries
            if attention.peak in self.attentions and self._has_queries_at(eqn, queries, keys):
                return None
        for atom, labels in zip(eqn.invars, self.graph.axes[eqn].operands):
            if eqn.primitive.name in ("dot_general", "reduce_sum") and queries in labels and keys in labels:
                low, high = bounds(atom, self.graph, {})
                if self._only_earlier((low != 0) | (high != 0), labels.index(queries), labels.index(keys)):
                    return None
        return Obstacle(eqn, "sums over later positions too")

    def _has_queries_at(self, eqn: ir.Eqn, queries: int, keys: int) -> bool:
        """Whether the label that is kept is that of the weights' own queries."""
        operands = zip(eqn.invars, self.graph.axes[eqn].operands)
        weights = self._attention_at[self.graph.order.node(eqn)].weights
        own = [(x, names) for x, names in operands if isinstance(x, ir.Var) and (x in weights or len(eqn.invars) == 1)]
        return all({names[axis] for axis in self[x].lags} == {queries, keys} for x, names in own)

    def _hides_later_keys(self, attention: Attention, queries: int) -> bool:
        hiding, graph = attention.hiding, self.graph
        lift = sum(max(np.max(a.factor * np.array(bounds(a.operand, graph, {}))), 0) for a in hiding.addends)
        if not lift < exactness.most_lift(hiding):
            return False
        masks = [mask for mask in hiding.masks if queries in mask.places]
        return any(self._only_earlier(m.shown_bounds(graph, {})[1], m.places.index(queries), m.axis) for m in masks)

    def _only_earlier(self, shown: np.ndarray, queries: int, keys: int) -> bool:
        apart = np.moveaxis(shown, (queries, keys), (-2, -1))
        pairs = apart.reshape(-1, *apart.shape[-2:]).any(0)
        return not np.triu(np.broadcast_to(pairs, (self.length, self.length)), 1).any()

    def _through_scan(self, node: int, facts: Sequence[Fact], base: Fact) -> list[Fact]:
        eqn = self.graph.eqns[node]
        loop, (body,) = ir.Loop(eqn), ir.bodies(eqn)
        _, constants, carry, stacked = loop.split(facts)
        broken = Obstacle(eqn, "steps along the positions")
        # A carry that the buffer reaches is held as one row, like dear work.
        carry = [dataclasses.replace(fact, is_dear=bool(fact.lags)) for fact in carry]
        for _ in range(0 if any(0 in fact.lags for fact in stacked) else _MOST_ROUNDS):
            inputs = [*constants, *carry, *(fact.shifted(-1) for fact in stacked)]
            inner = Causality(self.graph.enter(body), self.length, dict(zip(body.jaxpr.invars, inputs)))
            results = [inner[atom] for atom in body.jaxpr.outvars]
            if obstacle := next((fact.broken for fact in results if fact.broken), None):
                broken = obstacle
                break
            rows = [atom for atom in (*body.jaxpr.outvars, *body.jaxpr.invars) if inner[atom].is_dear]
            if any(
                inner.aligned_axis(atom) is None
                for atom in (*rows, *(c.new for c in loop.carries if inner[c.new].lags))
            ):
                break
            weaker = [_either(old, new) for old, new in zip(carry, results)]
            if weaker == carry:
                self.inner[node] = inner
                return [*carry, *(fact.shifted(1) for fact in results[len(carry) :])]
            carry = weaker
        return [dataclasses.replace(base, broken=broken)] * len(eqn.outvars)


def _either(a: Fact, b: Fact) -> Fact:
    lags = {axis: min(0, a.lags.get(axis, 0), b.lags.get(axis, 0)) for axis in (*a.lags, *b.lags)}
    return Fact(lags, bool(lags), None, a.unsteady or b.unsteady)


def _shifted(eqn: ir.Eqn, facts: Sequence[Fact], axis: int) -> list[dict[int, int]] | None:
    """The lag of an equation that moves positions, or reads a window of them."""
    name, params = eqn.primitive.name, eqn.params
    if any(set(fact.lags) - {axis} for fact in facts):
        return None
    if name == "concatenate" and axis == params["dimension"]:
        starts = np.cumsum([0, *(ir.shape(atom)[axis] for atom in eqn.invars)])
        return [{axis: min(int(start) + fact.lags[axis] for start, fact in zip(starts, facts) if fact.lags)}]
    if any(fact.lags for fact in facts[1:]):
        return None
    lag = facts[0].lags[axis]
    if name in families.CUMULATIVE and not params["reverse"]:
        return [{axis: lag}]
    if name == "pad" and not params["padding_config"][axis][2]:
        return [{axis: lag + params["padding_config"][axis][0]}]
    if name == "slice" and (params["strides"] is None or params["strides"][axis] == 1):
        return [{axis: lag - params["start_indices"][axis]}]
    if name == "conv_general_dilated" and axis in (numbers := params["dimension_numbers"]).lhs_spec[2:]:
        i = numbers.lhs_spec.index(axis) - 2
        reach = (ir.shape(eqn.invars[1])[numbers.rhs_spec[i + 2]] - 1) * params["rhs_dilation"][i]
        if params["window_strides"][i] == params["lhs_dilation"][i] == 1:
            return [{numbers.out_spec[i + 2]: lag + params["padding"][i][0] - reach}]
    return None
