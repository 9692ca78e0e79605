"""`met circuit run`: execute a checkpoint on the CPU."""
