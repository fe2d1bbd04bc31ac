"""The table of axes: where an axis goes, whether its positions mix, and how to resize or move it."""

from jaxpasses.analysis.axes.moving import apply_moved, contract, moved_block
from jaxpasses.analysis.axes.rules import has_rule
from jaxpasses.analysis.axes.signature import Signature
from jaxpasses.analysis.axes.slicing import Axes, Slicing, plan_slicing
from jaxpasses.analysis.axes.table import AxisTable

__all__ = [
    "Axes",
    "AxisTable",
    "Signature",
    "Slicing",
    "apply_moved",
    "contract",
    "has_rule",
    "moved_block",
    "plan_slicing",
]
