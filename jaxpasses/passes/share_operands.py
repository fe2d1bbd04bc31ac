"""Undo what `vmap` does to the operands of a cond: it copies them per lane, and guards each copy.

    dot(x[b, i], select(p, stop_gradient(v := broadcast(w)), v)[b, i, j])   ->   dot(x[b, i], w[i, j])

A guard only steers derivatives, so it goes once none can follow. An operand that is the same in every
lane is read once by products, convolutions and gathers, also inside loops, and work on it alone is done once.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import cost, effects, families
from jaxpasses.analysis.axes import AxisTable, Signature, contract, plan_slicing
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.lanes import is_guard
from jaxpasses.analysis.terms import Terms
from jaxpasses.context import Context
from jaxpasses.passes._base import Pass
from jaxpasses.passes._grouped_heads import unmerge_repeats

_WORTH_DOING_ONCE = families.FACTORIZATIONS | families.REDUCTIONS | {"dot_general", "conv_general_dilated", "sort"}

# Given the operands, with one copy in the place of each that was copied, the results.
_Rewrite = Callable[[list[Any]], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class ShareOperands(Pass):
    """Remove the `stop_gradient` guards and the per-lane copies that `vmap` adds to a cond's operands."""

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        unguarded = ir.rewrite_everywhere(jaxpr, lambda body, _: _remove_guards(body, context))
        live = jaxpr if unguarded is jaxpr else ir.drop_dead_code(unguarded)
        return ir.rewrite_everywhere(live, lambda body, _: _share(body, context))


def _remove_guards(jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
    if not any(eqn.primitive.name == "stop_gradient" for eqn in jaxpr.eqns):
        return jaxpr
    terms, builder = Terms.of(jaxpr), ir.Builder(jaxpr)
    for eqn in jaxpr.eqns:
        if is_guard(eqn, terms) and not (context.differentiable and ir.has_dtype(eqn.outvars[0], jnp.inexact)):
            builder.alias(eqn.outvars[0], eqn.invars[-1], eqn)
        else:
            builder.keep(eqn)
    return builder.finish()


def _share(jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
    """Rewrite until nothing changes: what is done once is broadcast, and may be shared in its turn."""
    while (shared := _Sharing(jaxpr, context).run()) is not jaxpr:
        jaxpr = ir.drop_dead_code(shared)
    return jaxpr


class _Sharing:
    def __init__(self, jaxpr: ir.Jaxpr, context: Context) -> None:
        self.jaxpr, self.context, self.table = jaxpr, context, AxisTable()
        self.machine = cost.machine(context.platform)
        # For each axis along which a value repeats itself, how many times.
        self.copies: dict[ir.Var, dict[int, int]] = collections.defaultdict(dict)

    @functools.cached_property
    def graph(self) -> DependenceGraph:
        return DependenceGraph.of(self.jaxpr)

    def run(self) -> ir.Jaxpr:
        builder = ir.Builder(self.jaxpr)
        for eqn in self.jaxpr.eqns:
            copied = any(self.copies.get(var) for var in ir.variables(eqn.invars))
            if eqn.primitive.name == "broadcast_in_dim" or (copied and eqn.primitive.name in families.FUSIBLE):
                self._note_copies(eqn)
            elif copied and self._is_plain(eqn) and (found := self._rewrite_for(eqn)):
                self._emit(builder, eqn, *found)
                continue
            is_batched = eqn.primitive.name == "dot_general" and eqn.params["dimension_numbers"][1][0]
            if not (is_batched and self._is_plain(eqn) and unmerge_repeats(builder, eqn, self.graph, self.copies)):
                builder.keep(eqn)
        return builder.finish()

    def _is_plain(self, eqn: ir.Eqn) -> bool:
        atoms = [*eqn.invars, *eqn.outvars]
        return all(ir.is_unsharded(a) and ir.has_static_shape(a) and ir.size(a) for a in atoms)

    def _copies_along(self, eqn: ir.Eqn, name: int | None) -> list[tuple[int, int, int]]:
        """(operand, axis, copies) for each operand that has the label `name`. 0 copies if it varies."""
        return [
            (i, labels.index(name), self.copies[atom].get(labels.index(name), 0) if isinstance(atom, ir.Var) else 0)
            for i, (atom, labels) in enumerate(zip(eqn.invars, self.table[eqn].operands))
            if name is not None and name in labels
        ]

    def _note_copies(self, eqn: ir.Eqn) -> None:
        if not self._is_plain(eqn) or not effects.is_pure(eqn, differentiable=False):
            return
        signature = self.table[eqn]
        for var, labels in zip(eqn.outvars, signature.results):
            for axis, name in enumerate(labels):
                counts = [copies for _, _, copies in self._copies_along(eqn, name)]
                if name is not None and (count := math.gcd(signature.blocks[name], *counts)) > 1 and all(counts):
                    self.copies[var][axis] = count

    def _rewrite_for(self, eqn: ir.Eqn) -> tuple[dict[int, int], int, _Rewrite] | None:
        """The axis of each operand of which one copy will do, the number of copies, and the new equation."""
        name = eqn.primitive.name
        if name == "conv_general_dilated" and (found := self._convolution(eqn)):
            return found
        if name in ("scan", "while", "cond", "remat2"):
            return self._loop(eqn)
        if ir.bodies(eqn):
            return None
        signature = self.table[eqn]
        for label in dict.fromkeys(label for labels in signature.results for label in labels):
            along = self._copies_along(eqn, label)
            copied = {i: axis for i, axis, copies in along if 1 < copies == ir.shape(eqn.invars[i])[axis]}
            if not copied or label is None:
                continue
            count = signature.blocks[label]
            if any(ir.shape(eqn.invars[i])[axis] != count for i, axis in copied.items()):
                continue
            if (
                len(copied) == len(along)
                and name in _WORTH_DOING_ONCE
                and self.machine.seconds(eqn) > self.machine.branch
            ):
                return copied, count, functools.partial(self._once, eqn, label, count)
            if len(along) == 2 and name == "dot_general":
                side = max(copied)
                return {side: copied[side]}, count, functools.partial(_dot, eqn, signature, side, copied[side])
            if len(along) == 2 and name == "gather" and 0 in copied:
                return {0: copied[0]}, count, functools.partial(_gather, eqn, copied[0])
        return None

    def _emit(self, builder: ir.Builder, eqn: ir.Eqn, copied: dict[int, int], count: int, rewrite: _Rewrite) -> None:
        wanted = {i: (eqn.invars[i], (axis,)) for i, axis in copied.items()}
        slicing = plan_slicing(self.graph, self.table, wanted.values(), self._copying_nodes(wanted.values()), [count])

        def build(values: ir.Values) -> Sequence[Any]:
            values.replay(slicing.whole_eqns())
            first = [_first_block(values[var], axes[0], count) for var, axes in slicing.taken]
            part = slicing.run(values, first, [Fraction(1, count)])
            with ir.located_at(eqn):
                return rewrite([part(*wanted[i]) if i in wanted else values.read(a) for i, a in enumerate(eqn.invars)])

        builder.emit(eqn.outvars, [*slicing.inputs(), *eqn.invars], build, eqn)
        if not ir.bodies(eqn):
            self.context.applied(eqn, f"{eqn.primitive.name} reads one operand in the place of {count} copies of it")

    def _copying_nodes(self, wanted: Any) -> set[int]:
        nodes, stack = set(), [atom for atom, _ in wanted]
        while stack:
            var = stack.pop()
            if self.copies.get(var) and self.graph.producer[var] not in nodes:
                nodes.add(self.graph.producer[var])
                stack += ir.variables(self.graph.eqns[self.graph.producer[var]].invars)
        return nodes

    def _once(self, eqn: ir.Eqn, label: int, count: int, operands: list[Any]) -> list[Any]:
        results = self.table.resize(eqn, operands, {label: Fraction(1, count)})
        return [jnp.broadcast_to(result, ir.shape(var)) for result, var in zip(results, eqn.outvars)]

    def _convolution(self, eqn: ir.Eqn) -> tuple[dict[int, int], int, _Rewrite] | None:
        """`vmap` makes each lane, with its copy of the kernel, a group of features."""
        numbers, groups, kernel = eqn.params["dimension_numbers"], eqn.params["feature_group_count"], eqn.invars[1]
        count = math.gcd(groups, self.copies[kernel].get(numbers.rhs_spec[0], 1)) if isinstance(kernel, ir.Var) else 1
        if count == 1 or eqn.params["batch_group_count"] != 1:
            return None

        def rewrite(operands: list[Any]) -> list[Any]:
            (image, weights), features, out = operands, numbers.lhs_spec[1], numbers.out_spec[1]
            lanes = image.reshape(*image.shape[:features], count, -1, *image.shape[features + 1 :])
            each = jax.vmap(lambda x: ir.bind(eqn, [x, weights], feature_group_count=groups // count), features, out)
            return [each(lanes)[0].reshape(ir.shape(eqn.outvars[0]))]

        return {1: numbers.rhs_spec[0]}, count, rewrite

    def _loop(self, eqn: ir.Eqn) -> tuple[dict[int, int], int, _Rewrite] | None:
        """Pass one copy of some operands in and broadcast them inside, if the bodies have no use for the broadcasts."""
        # By the number of copies and then by rank among an operand's copied axes, an axis of each operand.
        groups: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
        for i, atom in enumerate(eqn.invars):
            copies = self.copies[atom].items() if isinstance(atom, ir.Var) else ()
            for rank, (axis, count) in enumerate(entry for entry in copies if entry[1] == ir.shape(atom)[entry[0]]):
                groups[count, rank][i] = axis
        for (count, _), axes in groups.items():
            if found := self._bodies_with_one_copy(eqn, axes):
                return found[0], count, functools.partial(_bind_loop, eqn, found[1])
        return None

    def _bodies_with_one_copy(self, eqn: ir.Eqn, axes: dict[int, int]) -> tuple[dict[int, int], list[ir.Jaxpr]] | None:
        """Those of the operands in `axes` that can be shared, and the bodies that then run."""
        bodies = ir.bodies(eqn)
        axes = {i: axis for i, axis in axes.items() if all(_may_gain(body, i, axis) for body in bodies)}
        while axes:
            trial = dataclasses.replace(self.context, remarks=[])
            spread = [_broadcasting_inside(body, axes) for body in bodies]
            shared = [old if old is body.jaxpr else _share(old, trial) for old, body in zip(spread, bodies)]
            stored = {body.sources[k] for body, new in zip(bodies, shared) for k in _stored_broadcasts(new)}
            if stored.isdisjoint(axes):
                self.context.remarks.extend(trial.remarks)
                return (axes, shared) if any(new is not old for new, old in zip(shared, spread)) else None
            axes = {i: axis for i, axis in axes.items() if i not in stored}
        return None


def _bind_loop(eqn: ir.Eqn, bodies: list[ir.Jaxpr], operands: list[Any]) -> list[Any]:
    return ir.bind_with_bodies(eqn, operands, bodies)


def _first_block(value: Any, axis: int | None, count: int) -> Any:
    return value if axis is None else lax.slice_in_dim(value, 0, value.shape[axis] // count, axis=axis)


def _dot(eqn: ir.Eqn, signature: Signature, side: int, axis: int, operands: list[Any]) -> list[Any]:
    labels = list(signature.operands)
    labels[side] = labels[side][:axis] + labels[side][axis + 1 :]
    operands[side] = lax.squeeze(operands[side], [axis])
    return [contract(eqn, operands, labels, signature.results[0])]


def _gather(eqn: ir.Eqn, axis: int, operands: list[Any]) -> list[Any]:
    numbers = eqn.params["dimension_numbers"]
    batched = [
        pair for pair in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims) if pair[0] != axis
    ]
    numbers = numbers._replace(
        collapsed_slice_dims=tuple(sorted([*numbers.collapsed_slice_dims, axis])),
        operand_batching_dims=tuple(own for own, _ in batched),
        start_indices_batching_dims=tuple(other for _, other in batched),
    )
    return ir.bind(eqn, operands, dimension_numbers=numbers, unique_indices=False, indices_are_sorted=False)


def _inner_axis(body: ir.Body, operand: int, axis: int) -> int:
    """A scan's body lacks the leading axis of a stacked operand."""
    return axis - (len(ir.shape(body.parent.invars[operand])) - len(ir.shape(body.readers[operand])))


def _broadcasting_inside(body: ir.Body, axes: dict[int, int]) -> ir.Jaxpr:
    """The body, taking a single copy along the given axis of each of some operands."""
    jaxpr = body.jaxpr
    inner = {body.readers[i]: _inner_axis(body, i, axis) for i, axis in axes.items() if i in body.readers}
    if not inner:
        return jaxpr

    def one_copy(var: ir.Var) -> Any:
        return ir.with_shape(var, [1 if axis == inner[var] else size for axis, size in enumerate(ir.shape(var))])

    def run(*args: Any) -> list[Any]:
        pairs = zip(jaxpr.invars, args)
        return ir.evaluate(jaxpr, [jnp.broadcast_to(x, ir.shape(var)) if var in inner else x for var, x in pairs])

    return ir.trace(run, [one_copy(var) if var in inner else var.aval for var in jaxpr.invars])


def _may_gain(body: ir.Body, operand: int, axis: int) -> bool:
    """A quick test before the bodies are traced: does the operand go unused, or reach anything that could share it?"""
    if operand not in body.readers:
        return operand not in body.sources
    if _inner_axis(body, operand, axis) < 0:
        return False
    graph, reached = DependenceGraph.of(body.jaxpr), [body.readers[operand]]
    seen: set[int] = set()
    for var in reached:
        for node in set(graph.users[var]) - seen:
            seen.add(node)
            eqn = graph.eqns[node]
            if eqn.primitive.name in families.FUSIBLE:
                reached += eqn.outvars
            elif eqn.primitive.name in _WORTH_DOING_ONCE | {"gather"} or ir.bodies(eqn):
                return True
    return not seen


def _stored_broadcasts(jaxpr: ir.Jaxpr) -> set[int]:
    """The inputs of which a broadcast, or a view of one, reaches something that XLA cannot fuse it into."""
    positions = {var: i for i, var in enumerate(jaxpr.invars)}
    origins: dict[ir.Var, set[int]] = {}
    stored: set[int] = set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        read = set().union(*(origins.get(var, ()) for var in ir.variables(eqn.invars)))
        if name == "broadcast_in_dim" and ir.size(eqn.outvars[0]) > ir.size(eqn.invars[0]):
            read.update(positions[var] for var in ir.variables(eqn.invars) if var in positions)
        if name not in families.FUSIBLE:
            stored |= read
        elif name in families.VIEWS and read:
            origins.update(dict.fromkeys(eqn.outvars, read))
    return stored
