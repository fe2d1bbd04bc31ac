"""Grouping equations into calls."""
