"""Spellings of max and min pooling, and of their gradients."""
