"""The `cost` command: its flags, its record and its text."""
