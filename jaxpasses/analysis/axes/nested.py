"""The signature of a loop, branch or call, from those of the equations in its bodies."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Hashable, Sequence

from jaxpasses import ir
from jaxpasses.analysis.axes.signature import Labels, Signature, common_blocks


class NestedAxes:
    """Sorts all dimensions in and around an equation's bodies into classes that run together."""

    def __init__(self, eqn: ir.Eqn, signature_of: Callable[[ir.Eqn], Signature]) -> None:
        self._eqn, self._signature_of = eqn, signature_of
        self._parent: dict[Hashable, Hashable] = {}
        self._mixers: dict[Hashable, ir.Eqn] = {}
        self._blocks: list[tuple[Hashable, int]] = []
        self._apart: list[tuple[Sequence[Hashable], ir.Eqn]] = []
        self._places: list[dict[Hashable, int]] = []
        self._operands = [self._dimensions("in", i, len(ir.shape(atom))) for i, atom in enumerate(eqn.invars)]
        self._results = [self._dimensions("out", i, len(ir.shape(var))) for i, var in enumerate(eqn.outvars)]
        for body in ir.bodies(eqn):
            self._places.append({})
            self._connect(body, *self._read(body))

    @staticmethod
    def _dimensions(owner: Hashable, place: Hashable, rank: int) -> list[Hashable]:
        return [(owner, place, axis) for axis in range(rank)]

    def _find(self, dimension: Hashable) -> Hashable:
        parent = self._parent
        while (up := parent.get(dimension, dimension)) != dimension:
            parent[dimension] = dimension = parent.get(up, up)
        return dimension

    def _tie(self, these: Sequence[Hashable], those: Sequence[Hashable]) -> None:
        for a, b in zip(these, those):
            self._parent[self._find(a)] = self._find(b)

    def _read(self, body: ir.Body) -> tuple[list[list[Hashable]], list[list[Hashable]]]:
        """Tie the dimensions within a body, and return those of its inputs and its results."""
        stretched: dict[ir.Var, set[int]] = collections.defaultdict(set)

        def dimensions(place: Hashable, atom: ir.Atom) -> list[Hashable]:
            self._places[-1][place] = len(ir.shape(atom))
            return self._dimensions(body.index, place, len(ir.shape(atom)))

        def use(place: Hashable, atom: ir.Atom) -> list[Hashable]:
            mine = dimensions(place, atom)
            if isinstance(atom, ir.Literal) or atom in constants:
                self._mixers.update(dict.fromkeys(mine, self._eqn))
            else:
                tied = [axis for axis in range(len(mine)) if axis not in stretched[atom]]
                self._tie([mine[axis] for axis in tied], [(body.index, atom, axis) for axis in tied])
            return mine

        constants = ir.constants(body.jaxpr)
        inputs = [dimensions(var, var) for var in body.jaxpr.invars]
        for eqn in body.jaxpr.eqns:
            signature = self._signature_of(eqn)
            places = [use((eqn, i), atom) for i, atom in enumerate(eqn.invars)]
            places += [dimensions(var, var) for var in eqn.outvars]
            self._apply(eqn, signature, places)
            # Each user of a broadcast may give its new axes another meaning.
            if eqn.primitive.name == "broadcast_in_dim":
                stretched[eqn.outvars[0]] = set(range(len(places[-1]))).difference(signature.operands[0])
        return inputs, [use((None, i), atom) for i, atom in enumerate(body.jaxpr.outvars)]

    def _apply(self, eqn: ir.Eqn, signature: Signature, places: Sequence[Sequence[Hashable]]) -> None:
        parallel = {name for labels in signature.results for name in labels} - {None}
        first: dict[int | None, Hashable] = {}
        for i, (dimensions, labels) in enumerate(zip(places, [*signature.operands, *signature.results])):
            for axis, (dimension, name) in enumerate(zip(dimensions, labels)):
                if name in parallel or (name is not None and (signature.inner or signature.is_harmless)):
                    self._tie([dimension], [first.setdefault(name, dimension)])
                else:
                    self._mixers[dimension] = signature.mixers.get((i - len(eqn.invars), axis), eqn)
        self._blocks += [(dimension, signature.blocks[name]) for name, dimension in first.items() if name is not None]
        # Labels that meet in one value deeper down must not become one class.
        for labels in signature.meetings:
            self._apart.append(([first[name] for name in labels if name in first], eqn))

    def _connect(self, body: ir.Body, inputs: list[list[Hashable]], outputs: list[list[Hashable]]) -> None:
        eqn, operands, results = self._eqn, self._operands, self._results
        pairs = [(operands[position], dimensions) for position, dimensions in zip(body.sources, inputs)]
        if body.gives_results:
            pairs += zip(results, outputs)
        else:  # Under vmap the test gives a flag for each lane, and the lanes lead every carry.
            pairs += [(dimensions[: len(outputs[0])], outputs[0]) for dimensions in results]
        if loop := ir.Loop.of(eqn):
            _, _, carries, stacked = loop.split(operands)
            pairs += zip(carries, results)
            # A scan steps along the first axis of what is stacked, which its body lacks.
            self._mixers.update({dimensions[0]: eqn for dimensions in (*stacked, *results[len(carries) :])})
            pairs = [(outer[len(outer) - len(inner) :], inner) for outer, inner in pairs]
        for outer, inner in pairs:
            self._tie(outer, inner)

    def signature(self) -> Signature:
        eqn = self._eqn
        inner = [
            {place: self._dimensions(i, place, rank) for place, rank in p.items()} for i, p in enumerate(self._places)
        ]
        mixers = {self._find(dimension): mixer for dimension, mixer in self._mixers.items()}
        places = [*self._operands, *self._results, *(dimensions for body in inner for dimensions in body.values())]
        apart = [*((dimensions, eqn) for dimensions in places), *self._apart]
        for dimensions, blame in apart:
            roots = [self._find(dimension) for dimension in dimensions]
            mixers.update({root: blame for root in roots if roots.count(root) > 1 and root not in mixers})

        names: dict[Hashable, int] = {}
        for dimensions in (*self._operands, *self._results):
            for root in map(self._find, dimensions):
                if root not in mixers:
                    names.setdefault(root, len(names))

        def labels(dimensions: Sequence[Hashable]) -> Labels:
            return tuple(names.get(self._find(dimension)) for dimension in dimensions)

        operands, results = list(map(labels, self._operands)), list(map(labels, self._results))
        blocks = common_blocks(eqn, operands, results)
        for dimension, count in self._blocks:
            if (name := names.get(self._find(dimension))) is not None:
                blocks[name] = math.gcd(blocks[name], count)
        blame_for = {
            (i, axis): mixers[root]
            for i, dimensions in enumerate(self._results)
            for axis, root in enumerate(map(self._find, dimensions))
            if root in mixers
        }
        by_body = [{place: labels(dimensions) for place, dimensions in body.items()} for body in inner]
        meetings = dict.fromkeys(labels(dimensions) for dimensions, _ in apart)
        return Signature(operands, results, blocks, by_body, meetings, blame_for)
