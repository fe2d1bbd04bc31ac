"""The built-in passes. Each is a callable `(jaxpr, context) -> jaxpr`."""

from jaxpasses.passes.functionalize_conds import FunctionalizeConds
from jaxpasses.passes.merge_conds import MergeConds
from jaxpasses.passes.outline_subgraphs import OutlineSubgraphs
from jaxpasses.passes.prune_switches import PruneSwitches
from jaxpasses.passes.simplify import Simplify

DEFAULT = (
    Simplify(),
    PruneSwitches(),
    FunctionalizeConds(),
    MergeConds(),
)

__all__ = ["DEFAULT", "FunctionalizeConds", "MergeConds", "OutlineSubgraphs", "PruneSwitches", "Simplify"]
