"""Other ways to write an operation that XLA runs slowly."""
