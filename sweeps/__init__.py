"""What launches, compares or inspects runs. Each tool is a command: `python -m sweeps.NAME --help`."""
