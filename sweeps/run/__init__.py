"""Runs a sweep file, here or on Slurm. The command is in __main__.py."""
