"""Compare two programs' results, and time them."""
