"""The `sim` command: its flags, its record and its text."""
