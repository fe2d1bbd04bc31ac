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
from jaxpasses.passes.layout.store_stencils import StoreStencils
from jaxpasses.passes.layout.transpose_kv_cache import TransposeKVCache
from jaxpasses.passes.loops.exit_early import ExitEarly
from jaxpasses.passes.loops.hoist_invariants import HoistInvariants
from jaxpasses.passes.loops.split_stacked_carries import SplitStackedCarries
from jaxpasses.passes.loops.write_in_place import WriteInPlace
from jaxpasses.passes.outlining.outline_subgraphs import OutlineSubgraphs
from jaxpasses.passes.parts.compute_parts import ComputeParts
from jaxpasses.passes.rolling.roll_loops import RollLoops
from jaxpasses.passes.short_axes.split_short_axes import SplitShortAxes
from jaxpasses.passes.simplify import Simplify
from jaxpasses.passes.spellings.fuse_small_loops import FuseSmallLoops
from jaxpasses.passes.spellings.respell import Respell
from jaxpasses.passes.tiling.tile_large_values import TileLargeValues
from jaxpasses.passes.zeros.index_one_hots import IndexOneHots
from jaxpasses.passes.zeros.skip_zeros import SkipZeros

# The order, with the reason for each place. All but the first and the last five are repeated while they find work.
DEFAULT = (
    # The others then see one body, and the passes for loops apply. Shared values would hide that trips are alike.
    RollLoops(),
    # These tidy up, so that the others match fewer forms: equal values become one, a vmapped cond's weights are
    # shared again, and decided choices go.
    Simplify(),
    ShareOperands(),
    PruneSwitches(),
    # These prove something about a whole model, which they can do only while it is in one piece. A loop that has been
    # given a cache has no padding left to trim.
    DeriveKVCache(),
    TrimPadding(),
    # SkipZeros follows a router's one-hot gates, so it must see them before they become gathers.
    SkipZeros(),
    # The gathers that this makes are parts for the next to compute.
    IndexOneHots(),
    # Work that is cut away needs no tiles, no hoisting and no branch.
    ComputeParts(),
    BlockAttention(),
    # Invariant work leaves a loop before a branch can hold it there.
    HoistInvariants(),
    # The second merges the conds that the first makes.
    FunctionalizeConds(),
    MergeConds(),
    # A cache gets a carry of its own, then its order of axes, and only then windows, which copy its attention.
    SplitStackedCarries(),
    FoldTransposes(),
    TransposeKVCache(),
    WindowAttention(),
    # These copy work into chunks, so they come when it is as small as it will get.
    CompactLanes(),
    DropFinishedLanes(),
    # These mend the writes in the branches and selects that the passes above have left or made.
    WriteInPlace(),
    NarrowSelects(),
    # It turns a scan into a while loop, of which the others know less.
    ExitEarly(),
    # All others match the original primitives, and see through no barrier, so these wait until they are done.
    TileLargeValues(),
    Respell(),
    # This takes apart the small matrices that spellings have written out.
    SplitShortAxes(),
    StoreStencils(),
    FuseSmallLoops(),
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
    "FuseSmallLoops",
    "HoistInvariants",
    "IndexOneHots",
    "MergeConds",
    "NarrowSelects",
    "OutlineSubgraphs",
    "PruneSwitches",
    "Respell",
    "RollLoops",
    "ShareOperands",
    "Simplify",
    "SkipZeros",
    "SplitShortAxes",
    "SplitStackedCarries",
    "StoreStencils",
    "TileLargeValues",
    "TransposeKVCache",
    "TrimPadding",
    "WindowAttention",
    "WriteInPlace",
]
