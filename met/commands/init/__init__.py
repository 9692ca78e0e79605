"""The `init` command: its flags, its record and its text."""
