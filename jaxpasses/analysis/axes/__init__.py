"""The table of axes: where an axis goes, whether its positions mix, and how to change its size."""

from jaxpasses.analysis.axes.signature import Signature
from jaxpasses.analysis.axes.slicing import Axes, Slicing, plan_slicing
from jaxpasses.analysis.axes.table import AxisTable

__all__ = ["Axes", "AxisTable", "Signature", "Slicing", "plan_slicing"]
