"""Find all axes of a body that run along one axis of a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph

# A model that predicts the next token drops its last position, or its last few.
_MOST_DROPPED = 4


class Run(NamedTuple):
    """`length` positions, `inner` elements apart. After a reshape, an axis may hold several such runs."""

    length: int
    inner: int = 1

    def positions(self, shape: tuple[int, ...], axis: int) -> Any:
        """For each element along an axis, its position. The result broadcasts to `shape`."""
        numbers = lax.broadcasted_iota(jnp.int32, (shape[axis] // self.length // self.inner, *self), 1).ravel()
        return lax.expand_dims(numbers, [other for other in range(len(shape)) if other != axis])

    def shortened(self, value: Any, axis: int, by: int) -> Any:
        """Without the last positions. A negative number adds zeros to what was shortened."""
        shape, length = value.shape, self.length + min(by, 0)
        runs = value.reshape(*shape[:axis], -1, length, self.inner, *shape[axis + 1 :])
        if by > 0:
            runs = lax.slice_in_dim(runs, 0, length - by, axis=axis + 1)
        else:
            runs = jnp.pad(runs, [(0, -by * (own == axis + 1)) for own in range(runs.ndim)])
        return runs.reshape(*shape[:axis], -1, *shape[axis + 1 :])


# For the axes of one value.
Runs = Mapping[int, Run]


def follow(start: ir.Var, axis: int, graph: Graph, may_hold: Callable[[ir.Var], bool]) -> dict[ir.Var, dict[int, Run]]:
    """Spread from one axis through every equation that keeps its positions apart, forward and back."""
    found = {start: {axis: Run(ir.shape(start)[axis])}}
    pending = [(start, axis)]
    while pending:
        var, axis = pending.pop()
        for eqn in filter(None, [graph.producer(var), *graph.users(var)]):
            atoms = [*eqn.invars, *eqn.outvars]
            for place in (place for place, atom in enumerate(atoms) if atom is var):
                for other, own, run in linked(eqn, place, axis, found[var][axis], graph):
                    atom = atoms[other]
                    if isinstance(atom, ir.Var) and may_hold(atom) and own not in found.setdefault(atom, {}):
                        found[atom][own] = run
                        pending.append((atom, own))
    return found


def linked(eqn: ir.Eqn, place: int, axis: int, run: Run, graph: Graph) -> Iterator[tuple[int, int, Run]]:
    """The places, operands first, and the axes of an equation's values that run with an axis of one of them."""
    atoms, signature, name = [*eqn.invars, *eqn.outvars], graph.axes[eqn], eqn.primitive.name
    labels, size = [*signature.operands, *signature.results], ir.shape(atoms[place])[axis]
    other = len(eqn.invars) - place
    if name == "reshape" and eqn.params["dimensions"] is None:
        step, shape = run.inner * math.prod(ir.shape(atoms[place])[axis + 1 :]), ir.shape(atoms[other])
        for own in range(len(shape)):
            inner, rest = divmod(step, math.prod(shape[own + 1 :]))
            if not rest and shape[own] % (inner * run.length) == 0:
                yield from [(place, axis, run), (other, own, Run(run.length, inner))]
    elif _changes_only_the_end(eqn, axis) and size == run.length:
        yield from [(place, axis, run), (other, axis, Run(ir.shape(atoms[other])[axis]))]
    elif (label := labels[place][axis]) is not None and signature.blocks[label] == size:
        yield from ((i, names.index(label), run) for i, names in enumerate(labels) if label in names)


def _changes_only_the_end(eqn: ir.Eqn, axis: int) -> bool:
    name, params = eqn.primitive.name, eqn.params
    if name == "slice":
        dropped = ir.shape(eqn.invars[0])[axis] - params["limit_indices"][axis]
        is_plain = params["strides"] is None or params["strides"][axis] == 1
        return is_plain and params["start_indices"][axis] == 0 and 0 < dropped <= _MOST_DROPPED
    low, high, gap = params["padding_config"][axis] if name == "pad" else (0, 0, 0)
    return not low and not gap and 0 < high <= _MOST_DROPPED
