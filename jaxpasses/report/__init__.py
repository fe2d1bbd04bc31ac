"""What `explain` returns, and how people read it."""

from jaxpasses.report.findings import Compiled, Step
from jaxpasses.report.views import Report

__all__ = ["Compiled", "Report", "Step"]
