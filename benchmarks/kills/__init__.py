"""The kill campaign. See `python -m benchmarks.kills --help`."""
