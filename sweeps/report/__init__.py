"""Ranks runs, in a table and on a page. The command is in __main__.py."""
