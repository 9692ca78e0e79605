"""`met cost`: fit, apply and score the latency model."""
