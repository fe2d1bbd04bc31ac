"""What `explain` returns, and how people read it."""

from jaxpasses.report.advice import Advice
from jaxpasses.report.findings import Compiled, Measurement, Snapshot
from jaxpasses.report.views import Report

__all__ = ["Advice", "Compiled", "Measurement", "Report", "Snapshot"]
