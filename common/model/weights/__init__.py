"""Weights in and out: loading each rank's shard from safetensors, and exporting in the source's layout."""
