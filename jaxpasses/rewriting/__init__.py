"""Rules propose rewrites, and one driver applies them."""

from jaxpasses.rewriting.passes import Pass
from jaxpasses.rewriting.rewrite import Hazard, Note, Proposal, Refusal, Rewrite
from jaxpasses.rewriting.rules import Rule, Site

__all__ = ["Hazard", "Note", "Pass", "Proposal", "Refusal", "Rewrite", "Rule", "Site"]
