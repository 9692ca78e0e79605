"""The `run` command: its flags, its record and its text."""
