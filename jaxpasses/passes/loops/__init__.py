"""Rewrites of what loops carry."""
