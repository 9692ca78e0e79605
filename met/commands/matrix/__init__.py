"""The `matrix` command: its flags, its record and its text."""
