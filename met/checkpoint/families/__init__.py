"""One short mapping for each model family. `met.checkpoint.config` finds the modules."""
