"""Checks this machine, and prints one report."""
