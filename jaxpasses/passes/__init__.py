"""The built-in passes. Each is a callable `(jaxpr, context) -> jaxpr`."""

from jaxpasses.passes.attention.block_attention import BlockAttention
from jaxpasses.passes.attention.derive_kv_cache import DeriveKVCache
from jaxpasses.passes.attention.trim_padding import TrimPadding
from jaxpasses.passes.attention.window_attention import WindowAttention
from jaxpasses.passes.branches.functionalize_conds import FunctionalizeConds
from jaxpasses.passes.branches.merge_conds import MergeConds
from jaxpasses.passes.branches.prune_switches import PruneSwitches
from jaxpasses.passes.lanes.compact_lanes import CompactLanes
from jaxpasses.passes.lanes.drop_finished_lanes import DropFinishedLanes
from jaxpasses.passes.lanes.narrow_selects import NarrowSelects
from jaxpasses.passes.lanes.share_operands import ShareOperands
from jaxpasses.passes.layout.fold_transposes import FoldTransposes
from jaxpasses.passes.layout.transpose_kv_cache import TransposeKVCache
from jaxpasses.passes.loops.exit_early import ExitEarly
from jaxpasses.passes.loops.hoist_invariants import HoistInvariants
from jaxpasses.passes.loops.split_stacked_carries import SplitStackedCarries
from jaxpasses.passes.loops.write_in_place import WriteInPlace
from jaxpasses.passes.outlining.outline_subgraphs import OutlineSubgraphs
from jaxpasses.passes.parts.compute_parts import ComputeParts
from jaxpasses.passes.simplify import Simplify
from jaxpasses.passes.zeros.index_one_hots import IndexOneHots
from jaxpasses.passes.zeros.skip_zeros import SkipZeros

DEFAULT = (
    Simplify(),
    ShareOperands(),
    PruneSwitches(),
    DeriveKVCache(),
    TrimPadding(),
    SkipZeros(),
    IndexOneHots(),
    ComputeParts(),
    BlockAttention(),
    HoistInvariants(),
    FunctionalizeConds(),
    MergeConds(),
    SplitStackedCarries(),
    FoldTransposes(),
    TransposeKVCache(),
    WindowAttention(),
    CompactLanes(),
    DropFinishedLanes(),
    WriteInPlace(),
    NarrowSelects(),
    ExitEarly(),
)

__all__ = [
    "DEFAULT",
    "BlockAttention",
    "CompactLanes",
    "ComputeParts",
    "DeriveKVCache",
    "DropFinishedLanes",
    "ExitEarly",
    "FoldTransposes",
    "FunctionalizeConds",
    "HoistInvariants",
    "IndexOneHots",
    "MergeConds",
    "NarrowSelects",
    "OutlineSubgraphs",
    "PruneSwitches",
    "ShareOperands",
    "Simplify",
    "SkipZeros",
    "SplitStackedCarries",
    "TransposeKVCache",
    "TrimPadding",
    "WindowAttention",
    "WriteInPlace",
]
