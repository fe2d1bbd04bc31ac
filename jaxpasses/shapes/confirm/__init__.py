"""Confirm that a symbolic trace holds at one size, by comparing it with a trace at that size.

Python code that tests a symbolic size silently takes the generic branch, so nothing less is sound. JAX itself
spells one operation in several ways, depending on whether sizes are symbolic or 1, so both traces are brought to a
normal form first. Whatever that form leaves apart counts as different.
"""

from jaxpasses.shapes.confirm.constants import Snapshot, floats_from_sizes
from jaxpasses.shapes.confirm.numbering import Comparison, compare

__all__ = ["Comparison", "Snapshot", "compare", "floats_from_sizes"]
