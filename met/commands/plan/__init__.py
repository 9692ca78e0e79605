"""The `plan` command: its flags, its record and its text."""
