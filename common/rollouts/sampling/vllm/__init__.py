"""Sampling from stock vLLM servers over HTTP, and sending them each step's weights."""
