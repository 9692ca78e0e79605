"""One short mapping for each model family. `met.checkpoint.config` lists the modules."""
