"""The built-in passes. Each is a callable `(jaxpr, context) -> jaxpr`."""

from jaxpasses.passes.functionalize_conds import FunctionalizeConds
from jaxpasses.passes.prune_switches import PruneSwitches
from jaxpasses.passes.simplify import Simplify

DEFAULT = (
    Simplify(),
    PruneSwitches(),
    FunctionalizeConds(),
)

__all__ = ["DEFAULT", "FunctionalizeConds", "PruneSwitches", "Simplify"]
