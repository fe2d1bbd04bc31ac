"""Look up the signature of any equation, and apply an equation with an axis resized."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis import effects, parts
from jaxpasses.analysis.axes import rules
from jaxpasses.analysis.axes.nested import NestedAxes
from jaxpasses.analysis.axes.signature import Labels, Signature, common_blocks

# How much the dimensions of each label shrink.
Scales = Mapping[Any, Fraction]


class AxisTable:
    """Answers, and remembers, questions about the axes of equations with static shapes."""

    def __init__(self, *, trusts_libraries: bool = False) -> None:
        """With `trusts_libraries`, a reduction over lanes that only serves to skip work leaves them apart."""
        self._trusts_libraries = trusts_libraries
        self._signatures: dict[ir.Eqn, Signature] = {}

    def __getitem__(self, eqn: ir.Eqn) -> Signature:
        if eqn not in self._signatures:
            if eqn.primitive.name == "shard_map" or not effects.may_run_on_fewer_lanes(eqn):
                signature = Signature(*rules.unknown(eqn), {})
            elif self._trusts_libraries and ir.only_skips_work(eqn):
                lanes = tuple(range(len(ir.shape(eqn.invars[0]))))
                signature = Signature([lanes], [()], common_blocks(eqn, [lanes], [()]), is_harmless=True)
            elif ir.bodies(eqn):
                signature = NestedAxes(eqn, self.__getitem__).signature()
            else:
                operands, results = rules.label(eqn)
                blocks = common_blocks(eqn, operands, results)
                if eqn.primitive.name == "conv_general_dilated":
                    blocks[rules.FEATURE_GROUPS] = eqn.params["feature_group_count"]
                signature = Signature(operands, results, blocks)
            self._signatures[eqn] = signature
        return self._signatures[eqn]

    def lane_label(self, loop: ir.Loop, flags: ir.Var, axis: int) -> int | None:
        """The label of one axis of the flags in a while loop's test, if no lane along it can affect another."""
        signature = self[loop.eqn]
        label = signature.inner[0][flags][axis] if signature.inner else None
        return label if label is not None and signature.blocks[label] == ir.shape(flags)[axis] else None

    def keeps_lanes_apart(self, loop: ir.Loop) -> bool:
        """Whether what one lane of a vmapped while loop does is nothing to the others."""
        assert loop.test is not None
        (flags,) = loop.test.outvars
        if not isinstance(flags, ir.Var) or not ir.has_static_shape(flags):
            return False
        wide = [axis for axis, size in enumerate(loop.lanes) if size > 1]
        return all(self.lane_label(loop, flags, axis) is not None for axis in wide)

    def resize(self, eqn: ir.Eqn, operands: Sequence[Any], scales: Scales) -> list[Any]:
        """Apply `eqn` to operands whose labelled dimensions are already scaled."""
        signature, name = self[eqn], eqn.primitive.name
        if signature.inner:
            return ir.bind_with_bodies(eqn, operands, self.resize_bodies(eqn, scales))
        if name == "conv_general_dilated":
            groups = eqn.params["feature_group_count"] * scales.get(rules.FEATURE_GROUPS, 1)
            return ir.bind(eqn, operands, feature_group_count=int(groups))
        if name not in rules.SHAPE_PARAMS:
            return ir.bind(eqn, operands)
        param, side = rules.SHAPE_PARAMS[name]
        labels = signature.results[0] if side == "result" else signature.operands[0]
        # A gather's slices keep size 1 along its batch dimensions.
        sizes = [
            size if size == 1 else new
            for size, new in zip(eqn.params[param], _scaled(eqn.params[param], labels, scales))
        ]
        return ir.bind(eqn, operands, **{param: tuple(sizes)})

    def resize_bodies(self, eqn: ir.Eqn, scales: Scales) -> list[ir.Jaxpr]:
        return [self._resize_body(body.jaxpr, self[eqn], body.index, scales) for body in ir.bodies(eqn)]

    def _resize_body(self, jaxpr: ir.Jaxpr, signature: Signature, index: int, scales: Scales) -> ir.Jaxpr:
        labels = signature.inner[index]

        def run(*args: Any) -> list[Any]:
            values = ir.Values.entering(jaxpr, args)

            def rule(eqn: ir.Eqn) -> list[Any] | None:
                own = self[eqn]
                uses = [labels[eqn, i] for i in range(len(eqn.invars))]
                pairs = zip([*own.operands, *own.results], [*uses, *(labels[var] for var in eqn.outvars)])
                found = {
                    a: scales[b] for mine, outer in pairs for a, b in zip(mine, outer) if a is not None and b in scales
                }
                if not found:
                    return None
                operands = [_fit(values.read(atom), atom, use, scales) for atom, use in zip(eqn.invars, uses)]
                return self.resize(eqn, operands, found)

            values.replay(jaxpr.eqns, rule)
            return [_fit(values.read(a), a, labels[None, i], scales) for i, a in enumerate(jaxpr.outvars)]

        avals = [ir.aval(var).update(shape=_scaled(ir.shape(var), labels[var], scales)) for var in jaxpr.invars]
        return ir.trace(run, avals)


def _scaled(shape: Sequence[int], labels: Labels, scales: Scales) -> tuple[int, ...]:
    return tuple(int(size * scales[name]) if name in scales else size for size, name in zip(shape, labels))


def _fit(value: Any, atom: ir.Atom, labels: Labels, scales: Scales) -> Any:
    """Cut down a broadcast, which keeps its size because its users may not agree on one."""
    return parts.corner(value, _scaled(ir.shape(atom), labels, scales))
