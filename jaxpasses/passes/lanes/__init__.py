"""Rewrites of what `vmap` makes: selects with one flag for each lane, and copies for each lane."""
