"""What things cost on each platform. Every price and every threshold is here."""

from jaxpasses.targets.gain import Gain, format_seconds
from jaxpasses.targets.model.platforms import for_platform
from jaxpasses.targets.model.target import Target

__all__ = ["Gain", "Target", "for_platform", "format_seconds"]
