"""The code that `TrimPadding` puts in the place of a model."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.regions import with_expansions
from jaxpasses.analysis.marks import ATTENTION_WINDOW, SHORTER_LENGTH
from jaxpasses.emit.attempts import attempt_one, or_else
from jaxpasses.emit.masked_writes import all_finite
from jaxpasses.emit.resizing import resize
from jaxpasses.passes.attention import exactness
from jaxpasses.passes.attention.lengths import Runs
from jaxpasses.passes.attention.tail_tests import Tail, TailTests
from jaxpasses.passes.attention.tails import Claim, Divides, Hides, Tails


@dataclasses.dataclass(frozen=True)
class Trimmed:
    """The shortest length that the masks allow runs first. If it turns out not to be exact, the original runs."""

    tails: Tails
    tests: TailTests
    lengths: Sequence[int]

    @functools.cached_property
    def outputs(self) -> list[ir.Var]:
        return self.tails.graph.order.escaping(self.tails.nodes)

    @functools.cached_property
    def _eqns(self) -> list[ir.Eqn]:
        graph = self.tails.graph
        return [graph.eqns[node] for node in with_expansions(graph, self.tails.nodes)]

    def inputs(self) -> list[ir.Var]:
        own = [self.tails.graph.eqns[node] for node in self.tails.nodes]
        return ir.free_variables(own, ir.free_variables(self._eqns))

    @SHORTER_LENGTH.scope()
    def build(self, values: ir.Values) -> list[Any]:
        tests, order, inside = self.tests, self.tails.graph.order, set(self.tails.nodes)
        claims = tests.distinct(claim for claim in self.tails.claims if not isinstance(claim, Divides))
        early = [claim for claim in claims if inside.isdisjoint(order.producers(tests.reads(claim)))]
        late = [claim for claim in claims if claim not in early]
        with ir.located_at(self.tails.first.exp), ATTENTION_WINDOW.scope():
            blind = tests.blind_rows(early, values)
            tails = [Tail(self.tails.length - length, blind) for length in self.lengths]
            index = jnp.int32(len(tails))
            for number, tail in reversed(list(enumerate(tails))):
                index = jnp.where(tests.hold(early, values, tail), jnp.int32(number), index)

        def whole() -> list[Any]:
            inner = values.fork()
            inner.replay(self._eqns)
            return inner.read_all(self.outputs)

        short = [functools.partial(self._on_head, tail, late, values) for tail in tails]
        return or_else(attempt_one(index, short, self.outputs, self.outputs), whole)

    def _on_head(self, tail: Tail, late: Sequence[Claim], outer: ir.Values) -> tuple[Any, list[Any]]:
        tails, values, heads, order = self.tails, outer.fork(), ir.Values(), self.tails.graph.order

        def head_of(node: int, position: int) -> Any:
            atom, runs = order.eqns[node].invars[position], tails.cuts[node][position]
            return heads.read(atom) if tails.made(atom) else _shortened(values.read(atom), runs, tail.dropped)

        for eqn in self._eqns:
            node = order.node(eqn)
            with ir.located_at(eqn):
                if node in tails.readers:
                    results = self._read(node, heads.read(eqn.invars[0]), values)
                elif node in tails.cuts:
                    results = self._apply(node, [head_of(node, i) for i in range(len(eqn.invars))], tail.dropped)
                    heads.update(zip(eqn.outvars, results))
                    results = [self._padded(var, x, tail.dropped) for var, x in zip(eqn.outvars, results)]
                else:
                    results = ir.bind(eqn, values.read_all(eqn.invars))
            values.update((var, x) for var, x in zip(eqn.outvars, results) if x is not None)

        with ir.located_at(tails.first.exp), ATTENTION_WINDOW.scope():
            is_exact = self.tests.hold(late, values, tail) & self._is_sound(head_of, tail)
            # A NaN beside the mask fills the tail too, where we pad with zeros.
            is_exact &= all_finite(heads[var] for var in self.outputs if var in tails.padded)
        return ir.varying_like(is_exact, self.outputs), values.read_all(self.outputs)

    def _is_sound(self, head_of: Callable[[int, int], Any], tail: Tail) -> Any:
        """Whether the tail would have weighed exactly zero, and not 0 / 0, in all rows that count."""
        tails, order = self.tails, self.tails.graph.order
        # All layers are tested at once, which takes the least code.
        alike: dict[str, list[tuple[int, Any]]] = collections.defaultdict(list)
        for claim in tails.claims:
            if isinstance(claim, Hides):
                softmax = tails.softmaxes[claim.node]
                node = order.node(softmax.shift)
                flags = exactness.stands_out(softmax.hiding, head_of(node, 1))
            elif isinstance(claim, Divides):
                node, flags = claim.node, jnp.abs(head_of(claim.node, 1)) > 0
            else:
                continue
            alike[str([flags.shape, tails.cuts[node][1], self.tests.batch.at(node, 1)])].append((node, flags))
        is_sound = jnp.array(True)
        for (node, *_), flags in (zip(*pairs) for pairs in alike.values()):
            is_unneeded = _shortened(self.tests.in_any_tail(node, 1, tail), tails.cuts[node][1], tail.dropped)
            is_sound &= (functools.reduce(lax.bitwise_and, flags) | is_unneeded).all()
        return is_sound

    def _padded(self, var: ir.Var, head: Any, dropped: int) -> Any:
        """The whole value, if anything reads it."""
        runs = self.tails.made(var) or {}
        return _shortened(head, runs, -dropped) if not runs or var in self.tails.padded else None

    def _read(self, node: int, head: Any, values: ir.Values) -> list[Any]:
        eqn = self.tails.graph.eqns[node]
        return ir.bind(eqn, [head, *values.read_all(eqn.invars[1:])])

    def _apply(self, node: int, operands: Sequence[Any], dropped: int) -> list[Any]:
        graph, cut = self.tails.graph, self.tails.cuts[node]
        eqn, signature = graph.eqns[node], graph.axes[graph.eqns[node]]
        sizes, runs = list(ir.shape(eqn.outvars[0])), cut[len(eqn.invars)]
        for axis, run in runs.items():
            sizes[axis] -= sizes[axis] // run.length * dropped
        if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None:
            return [lax.reshape(operands[0], sizes)]
        if eqn.primitive.name == "slice":
            limits = [sizes[axis] if axis in runs else limit for axis, limit in enumerate(eqn.params["limit_indices"])]
            return ir.bind(eqn, operands, limit_indices=tuple(limits))
        pairs = zip(cut, [*signature.operands, *signature.results])
        scales = {
            names[a]: Fraction(run.length - dropped, run.length) for own, names in pairs for a, run in own.items()
        }
        scales.pop(None, None)
        return resize(graph.axes, eqn, operands, scales)


def _shortened(value: Any, runs: Runs, by: int) -> Any:
    for axis, run in runs.items():
        value = run.shortened(jnp.asarray(value), axis, by)
    return value
