"""Keep programs clear of the faults of some releases of XLA."""
