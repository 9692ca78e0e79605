"""The `search` command: its flags, its record and its text."""
