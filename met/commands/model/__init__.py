"""The `model` command: its flags, its record and its text."""
