"""Tells whether a change made training slower. The command is in __main__.py."""
