"""The built-in passes. Each is a callable `(jaxpr, context) -> jaxpr`."""

from jaxpasses.passes.compact_lanes import CompactLanes
from jaxpasses.passes.functionalize_conds import FunctionalizeConds
from jaxpasses.passes.merge_conds import MergeConds
from jaxpasses.passes.narrow_selects import NarrowSelects
from jaxpasses.passes.outline_subgraphs import OutlineSubgraphs
from jaxpasses.passes.prune_switches import PruneSwitches
from jaxpasses.passes.share_operands import ShareOperands
from jaxpasses.passes.simplify import Simplify

DEFAULT = (
    Simplify(),
    ShareOperands(),
    PruneSwitches(),
    FunctionalizeConds(),
    MergeConds(),
    CompactLanes(),
    NarrowSelects(),
)

__all__ = [
    "DEFAULT",
    "CompactLanes",
    "FunctionalizeConds",
    "MergeConds",
    "NarrowSelects",
    "OutlineSubgraphs",
    "PruneSwitches",
    "ShareOperands",
    "Simplify",
]
