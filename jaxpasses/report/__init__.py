"""What `explain` returns, and how people read it."""

from jaxpasses.report.advice import Advice
from jaxpasses.report.findings import Compiled, Measurement, Step
from jaxpasses.report.views import Report

__all__ = ["Advice", "Compiled", "Measurement", "Report", "Step"]
