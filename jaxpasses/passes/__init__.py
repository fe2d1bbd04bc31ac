"""The built-in passes. Each is a callable `(jaxpr, context) -> jaxpr`."""

from jaxpasses.passes.compact_lanes import CompactLanes
from jaxpasses.passes.fold_transposes import FoldTransposes
from jaxpasses.passes.functionalize_conds import FunctionalizeConds
from jaxpasses.passes.merge_conds import MergeConds
from jaxpasses.passes.narrow_selects import NarrowSelects
from jaxpasses.passes.outline_subgraphs import OutlineSubgraphs
from jaxpasses.passes.prune_switches import PruneSwitches
from jaxpasses.passes.share_operands import ShareOperands
from jaxpasses.passes.simplify import Simplify
from jaxpasses.passes.split_stacked_carries import SplitStackedCarries
from jaxpasses.passes.transpose_kv_cache import TransposeKVCache
from jaxpasses.passes.window_attention import WindowAttention

DEFAULT = (
    Simplify(),
    ShareOperands(),
    PruneSwitches(),
    FunctionalizeConds(),
    MergeConds(),
    SplitStackedCarries(),
    FoldTransposes(),
    WindowAttention(),
    CompactLanes(),
    NarrowSelects(),
    TransposeKVCache(),
)

__all__ = [
    "DEFAULT",
    "CompactLanes",
    "FoldTransposes",
    "FunctionalizeConds",
    "MergeConds",
    "NarrowSelects",
    "OutlineSubgraphs",
    "PruneSwitches",
    "ShareOperands",
    "Simplify",
    "SplitStackedCarries",
    "TransposeKVCache",
    "WindowAttention",
]
