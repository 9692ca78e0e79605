"""The `device` command: its flags, its record and its text."""
