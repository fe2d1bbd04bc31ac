"""Rewrites of masked attention."""
