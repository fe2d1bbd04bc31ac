"""Spellings of elementwise functions for which XLA calls the C library."""
