"""Spellings of sorts and searches. Orders, ties and bits are those of XLA."""
