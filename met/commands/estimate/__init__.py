"""The `estimate` command: its flags, its record and its text."""
