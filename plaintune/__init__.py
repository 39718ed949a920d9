"""The installed form of the project. The scripts, `common/` and `sweeps/` lie inside this package, unchanged."""
