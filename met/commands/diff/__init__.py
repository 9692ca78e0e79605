"""The `diff` command: its flags, its record and its text."""
