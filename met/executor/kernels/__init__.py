"""The arithmetic of each op, in NumPy and float32."""
