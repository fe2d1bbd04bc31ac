"""Passes for work whose result is multiplied by zero."""
