"""Apply an equation with some of its axes resized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.axes import AxisTable, Labels, rules
from jaxpasses.emit.parts import corner

# How much the dimensions of each label shrink.
Scales = Mapping[Any, Fraction]


def resize(table: AxisTable, eqn: ir.Eqn, operands: Sequence[Any], scales: Scales) -> list[Any]:
    """Apply `eqn` to operands whose labelled dimensions are already scaled."""
    signature, name = table[eqn], eqn.primitive.name
    if signature.inner:
        return ir.bind_with_bodies(eqn, operands, resize_bodies(table, eqn, scales))
    if name == "conv_general_dilated":
        groups = eqn.params["feature_group_count"] * scales.get(rules.FEATURE_GROUPS, 1)
        return ir.bind(eqn, operands, feature_group_count=int(groups))
    if name not in rules.SHAPE_PARAMS:
        return ir.bind(eqn, operands)
    param, side = rules.SHAPE_PARAMS[name]
    labels = signature.results[0] if side == "result" else signature.operands[0]
    # A gather's slices keep size 1 along its batch dimensions.
    sizes = zip(eqn.params[param], _scaled(eqn.params[param], labels, scales))
    return ir.bind(eqn, operands, **{param: tuple(old if old == 1 else new for old, new in sizes)})


def resize_bodies(table: AxisTable, eqn: ir.Eqn, scales: Scales) -> list[ir.Jaxpr]:
    return [_resize_body(table, body.jaxpr, table[eqn].inner[body.index], scales) for body in ir.bodies(eqn)]


def _resize_body(table: AxisTable, jaxpr: ir.Jaxpr, labels: Mapping[Any, Labels], scales: Scales) -> ir.Jaxpr:
    def run(*args: Any) -> list[Any]:
        values = ir.Values.entering(jaxpr, args)

        def rule(eqn: ir.Eqn) -> list[Any] | None:
            own = table[eqn]
            uses = [labels[eqn, i] for i in range(len(eqn.invars))]
            pairs = zip([*own.operands, *own.results], [*uses, *(labels[var] for var in eqn.outvars)])
            found = {
                a: scales[b] for mine, outer in pairs for a, b in zip(mine, outer) if a is not None and b in scales
            }
            if not found:
                return None
            operands = [_fit(values.read(atom), atom, use, scales) for atom, use in zip(eqn.invars, uses)]
            return resize(table, eqn, operands, found)

        values.replay(jaxpr.eqns, rule)
        return [_fit(values.read(atom), atom, labels[None, i], scales) for i, atom in enumerate(jaxpr.outvars)]

    avals = [ir.aval(var).update(shape=_scaled(ir.shape(var), labels[var], scales)) for var in jaxpr.invars]
    return ir.trace(run, avals)


def _scaled(shape: Sequence[int], labels: Labels, scales: Scales) -> tuple[int, ...]:
    return tuple(int(size * scales[name]) if name in scales else size for size, name in zip(shape, labels))


def _fit(value: Any, atom: ir.Atom, labels: Labels, scales: Scales) -> Any:
    """Cut down a broadcast, which keeps its size because its users may not agree on one."""
    return corner(value, _scaled(ir.shape(atom), labels, scales))
