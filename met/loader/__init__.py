"""Turn the name or folder that a user gives into a `Model`."""
