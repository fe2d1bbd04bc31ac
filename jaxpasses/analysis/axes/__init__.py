"""The table of axes: where an axis goes, whether its positions mix, and how to resize or move it."""

from jaxpasses.analysis.axes.moving import apply_moved, contract, moved_block
from jaxpasses.analysis.axes.rules import SHAPE_PARAMS, has_rule, label, may_be_batched
from jaxpasses.analysis.axes.signature import Labels, Signature
from jaxpasses.analysis.axes.table import AxisTable

__all__ = [
    "SHAPE_PARAMS",
    "AxisTable",
    "Labels",
    "Signature",
    "apply_moved",
    "contract",
    "has_rule",
    "label",
    "may_be_batched",
    "moved_block",
]
