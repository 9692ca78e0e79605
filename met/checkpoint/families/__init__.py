"""One short mapping for each model family. `met.checkpoint.known` finds the modules."""
