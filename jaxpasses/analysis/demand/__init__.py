"""Which parts of a value are read, and what must run for them."""
