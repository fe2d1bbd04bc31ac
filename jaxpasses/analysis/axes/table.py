"""Look up the signature of any equation."""

from __future__ import annotations

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.analysis.axes import rules
from jaxpasses.analysis.axes.nested import NestedAxes
from jaxpasses.analysis.axes.signature import Signature, common_blocks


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
