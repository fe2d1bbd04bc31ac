"""Spellings of elementwise functions that XLA does not vectorize or fuse."""
