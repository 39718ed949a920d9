"""Machinery that the scripts share. docs/architecture.md lists what a fork may rely on."""
