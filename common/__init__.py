"""Machinery that the scripts share. docs/architecture.md has the map, and lists what a fork may rely on."""
