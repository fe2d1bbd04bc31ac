"""Find linear algebra that would be faster in another form, which rounds differently and so is the user's to choose."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.targets import Target
from jaxpasses.targets.model import hoisting

# A name for each axis of a value. Axes with one name are multiplied together, as in an einsum.
_Labels = tuple[int, ...]
_MOST_STEPS = 32


class Chance(NamedTuple):
    """`at` makes a matrix that only products read. `saving` is in seconds, for one run of their body."""

    kind: str
    at: ir.Eqn
    reader: ir.Eqn
    saving: float


class _Reader(NamedTuple):
    """A product that reads a matrix as its operand `side`. `axes` are the matrix's axes, in the order that it sees."""

    product: ir.Eqn
    side: int
    axes: tuple[int, ...]
    is_summand: bool


@dataclasses.dataclass
class Finder:
    graph: Graph
    target: Target

    def __post_init__(self) -> None:
        self._timing, self._fresh = self.target.timing(self.graph.jaxpr), itertools.count()
        self._taken = {self.graph.eqns[node] for node in hoisting.done_once(self.graph)}

    def chances(self) -> Iterator[Chance]:
        for eqn in reversed(self.graph.eqns):
            is_candidate = eqn.primitive.name == "dot_general" or _inverts(eqn)
            if not is_candidate or eqn in self._taken or not all(map(ir.has_static_shape, eqn.outvars)):
                continue
            matrix, between = eqn.outvars[0], list[ir.Eqn]()
            readers = self._readers(matrix, tuple(range(len(ir.shape(matrix)))), False, between)
            if not readers or not all(ir.has_static_shape(reader.product.outvars[0]) for reader in readers):
                continue
            chance = self._solve(eqn, readers) if _inverts(eqn) else self._reorder(eqn, readers, between)
            if chance.saving > 0:
                yield chance

    def _readers(self, var: ir.Var, axes: tuple[int, ...], is_summand: bool, between: list[ir.Eqn]) -> list[_Reader]:
        """The products that read `var` through linear steps, which go into `between`. Empty if anything else does."""
        found = []
        if var in ir.variables(self.graph.jaxpr.outvars):
            return []
        for eqn in (self.graph.eqns[node] for node in sorted(set(self.graph.order.readers[var]))):
            name, result = eqn.primitive.name, eqn.outvars[0] if eqn.outvars else var
            if ir.variables(eqn.invars).count(var) > 1 or eqn in self._taken or _inverts(eqn):
                return []
            if name == "dot_general":
                found.append(_Reader(eqn, 0 if eqn.invars[0] is var else 1, axes, is_summand))
                continue
            adds = name in ("add", "add_any", "sub") and ir.shape(result) == ir.shape(var)
            if not adds and _passed_on(eqn) is not var:
                return []
            moved = tuple(axes[axis] for axis in eqn.params["permutation"]) if name == "transpose" else axes
            if not (further := self._readers(result, moved, is_summand or adds, between)):
                return []
            between.append(eqn)
            found += further
        return found

    def _reorder(self, product: ir.Eqn, readers: list[_Reader], between: list[ir.Eqn]) -> Chance:
        """Give each reader the factors of `product`, to multiply in the best order."""
        replaced, new_time = [*between], 0.0
        for reader in readers:
            result = self._labels(len(ir.shape(reader.product.outvars[0])))
            operands = self._operand_labels(reader.product, result)
            own = tuple(operands[reader.side][reader.axes.index(axis)] for axis in range(len(reader.axes)))
            factors = self._factors(product, own, replaced)
            factors.append((reader.product.invars[1 - reader.side], operands[1 - reader.side]))
            new_time += self._time_in_best_order(factors, result, product)
            # The other summands still need the reader as it is.
            replaced += [] if reader.is_summand else [reader.product]
        saving = self._timing.total(set(replaced)) - new_time
        if saving > 0:
            self._taken.update(replaced)
        return Chance("sum" if any(r.is_summand for r in readers) else "chain", product, readers[0].product, saving)

    def _factors(self, eqn: ir.Eqn, labels: _Labels, replaced: list[ir.Eqn]) -> list[tuple[ir.Atom, _Labels]]:
        """The arrays whose product `eqn` gives, as far back as nothing else reads the steps."""
        replaced.append(eqn)
        if eqn.primitive.name == "dot_general":
            operands = list(zip(eqn.invars, self._operand_labels(eqn, labels)))
        else:
            order = eqn.params.get("permutation", range(len(labels)))
            operands = [(eqn.invars[0] if (var := _passed_on(eqn)) is None else var, _unpermuted(labels, order))]
        factors = []
        for atom, own in operands:
            maker = self._private_maker(atom) if len(replaced) < _MOST_STEPS else None
            factors += self._factors(maker, own, replaced) if maker else [(atom, own)]
        return factors

    def _private_maker(self, atom: ir.Atom) -> ir.Eqn | None:
        order = self.graph.order
        if not isinstance(atom, ir.Var) or atom not in order.node_of or len(order.readers[atom]) > 1:
            return None
        eqn = self.graph.eqns[order.node_of[atom]]
        is_linear = eqn.primitive.name == "dot_general" or _passed_on(eqn) is not None
        is_free = eqn not in self._taken and atom not in ir.variables(self.graph.jaxpr.outvars)
        return eqn if is_linear and is_free else None

    def _labels(self, count: int) -> _Labels:
        return tuple(itertools.islice(self._fresh, count))

    def _operand_labels(self, product: ir.Eqn, result: _Labels) -> list[_Labels]:
        summed, batch = product.params["dimension_numbers"]
        shared = result[: len(batch[0])] + self._labels(len(summed[0]))
        free = iter(result[len(batch[0]) :])
        operands = []
        for side, atom in enumerate(product.invars):
            named = dict(zip((*batch[side], *summed[side]), shared))
            operands.append(tuple(named[axis] if axis in named else next(free) for axis in range(len(ir.shape(atom)))))
        return operands

    def _time_in_best_order(self, factors: list[tuple[ir.Atom, _Labels]], result: _Labels, like: ir.Eqn) -> float:
        def multiply(*arrays: Any) -> list[Any]:
            pairs = itertools.chain.from_iterable(zip(arrays, (labels for _, labels in factors)))
            return [jnp.einsum(*pairs, result)]

        shapes = [jax.core.ShapedArray(ir.shape(atom), ir.dtype(like.outvars[0])) for atom, _ in factors]
        return self.target.timing(ir.flatten(ir.trace(multiply, shapes), differentiable=False)).of_body

    def _solve(self, last: ir.Eqn, readers: list[_Reader]) -> Chance:
        """An inverse is a solve for each column of the identity, where the readers need one for each of theirs."""
        steps, order = {last: None}, self.graph.order
        for eqn in (queue := [last]):
            makers = (self.graph.eqns[node] for node in order.before[order.node_of[eqn.outvars[0]]])
            onward = [maker for maker in makers if _inverts(maker) and maker not in steps]
            steps.update(dict.fromkeys(onward))
            queue += onward
        solves = self._timing.total(eqn for eqn in steps if eqn.primitive.name == "triangular_solve")
        share = sum(ir.size(reader.product.outvars[0]) for reader in readers) / ir.size(last.outvars[0])
        saving = solves * (1 - share) + self._timing.total(reader.product for reader in readers)
        is_whole = solves and not any(reader.is_summand for reader in readers)
        return Chance("inverse", last, readers[0].product, saving if is_whole else 0.0)


def _inverts(eqn: ir.Eqn) -> bool:
    return "jit(inv)" in ir.named_scopes(eqn)


def _passed_on(eqn: ir.Eqn) -> ir.Atom | None:
    """The operand that `eqn` only transposes, converts or scales."""
    name, arrays = eqn.primitive.name, [atom for atom in eqn.invars if ir.shape(atom)]
    is_scaling = name == "mul" or (name == "div" and not ir.shape(eqn.invars[1]))
    return (
        arrays[0] if len(arrays) == 1 and (is_scaling or name in ("transpose", "convert_element_type", "neg")) else None
    )


def _unpermuted(labels: _Labels, permutation: Any) -> _Labels:
    return tuple(label for _, label in sorted(zip(permutation, labels)))
