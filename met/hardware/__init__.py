"""Read and check the device registry and classes."""
