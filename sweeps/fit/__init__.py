"""Whether a run fits in memory, and what to change if not."""
