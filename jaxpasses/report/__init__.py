"""Remarks, as people read them."""

from jaxpasses.report.text import Report

__all__ = ["Report"]
