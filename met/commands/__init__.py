"""Parse, call a workflow, print."""
