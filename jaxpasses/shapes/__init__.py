"""Dynamic shape erasure: one program on padded arrays serves every size up to its bucket."""

from jaxpasses.shapes.erase import erase_shapes
from jaxpasses.shapes.padding import NoExactRule

__all__ = ["NoExactRule", "erase_shapes"]
