"""What numbers a value may hold, which values are equal, and what one predicate says about another."""

from jaxpasses.analysis.predicates.facts import Facts
from jaxpasses.analysis.predicates.ranges import Range
from jaxpasses.analysis.predicates.reading import Known, Terms
from jaxpasses.analysis.predicates.terms import Term

__all__ = ["Facts", "Known", "Range", "Term", "Terms"]
