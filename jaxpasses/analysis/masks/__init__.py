"""Masks, and the zeros that they make."""
