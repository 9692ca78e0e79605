"""One reader for each way that a config declares its quantisation."""
