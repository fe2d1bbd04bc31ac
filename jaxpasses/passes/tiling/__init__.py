"""Compute large values a block at a time."""
