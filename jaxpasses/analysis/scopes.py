"""The named scopes around code that passes add. They show in profiles, and mark what is already done."""

ALL_LANES = "all_lanes"
FLAGGED_LANES = "flagged_lanes"
ATTENTION_WINDOW = "attention_window"
KV_CACHE = "kv_cache"
# Most of a bucket is true elements, so a mask of the rest is never worth a branch.
PADDING = "padding"
