"""Rewrites of conds, and of selects on a scalar."""
