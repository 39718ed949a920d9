"""Times the scripts beside TRL. The command is in __main__.py."""
