"""Spellings of gathers and scatters."""
