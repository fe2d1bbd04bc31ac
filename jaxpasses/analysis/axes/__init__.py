"""The table of axes: where an axis goes, and whether its positions mix."""

from jaxpasses.analysis.axes.rules import SHAPE_PARAMS, has_rule, label, may_be_batched
from jaxpasses.analysis.axes.signature import Axes, Labels, Signature
from jaxpasses.analysis.axes.table import AxisTable

__all__ = ["SHAPE_PARAMS", "Axes", "AxisTable", "Labels", "Signature", "has_rule", "label", "may_be_batched"]
