"""Scores a file of samples, pairs or demonstrations, and sums the scores up."""
