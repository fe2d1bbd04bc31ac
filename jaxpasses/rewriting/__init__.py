"""Rules make offers, one chooser picks, and one driver applies them."""

from jaxpasses.rewriting.offers import Hazard, Miss, Note, Offer, Proposal
from jaxpasses.rewriting.passes import Pass
from jaxpasses.rewriting.rules import Rule, Site

__all__ = ["Hazard", "Miss", "Note", "Offer", "Pass", "Proposal", "Rule", "Site"]
