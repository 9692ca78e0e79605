"""A file or folder for each command, with its flags, its record and its text."""
