"""Rewrites of the order in which axes are stored and read."""
