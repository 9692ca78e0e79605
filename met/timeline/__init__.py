"""Schedule tasks on streams, and show the events that result."""
