"""What launches or compares runs. Each module here is a command: `python -m sweeps.NAME --help`."""
