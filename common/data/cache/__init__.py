"""Token ids on disk: each source is tokenised once, and ranks and runs share the result."""
