"""The commands: `mpitrain NAME` is NAME.py, which parses, calls and prints."""
