"""The built-in sampler: an unsharded copy of the policy on each rank, with continuous batching and a paged cache."""
