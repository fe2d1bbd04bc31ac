"""Spellings of small linear algebra."""
