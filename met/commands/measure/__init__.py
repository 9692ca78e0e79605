"""The `measure` command: its flags, its record and its text."""
